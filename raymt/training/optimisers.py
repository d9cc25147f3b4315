"""The optimisers: their interface, the implementations, and the choice among them.

To add an optimiser:

1. Subclass `BaseOptimiser` in this file, and implement `state_sizes` and `update`.
2. Return it from `choose_optimiser`, for a setting that you add to `TrainSettings`.
3. Describe the setting in docs/reference/configuration.md, and the state in formats.md beside it.

Modules, offloading and checkpoints need no change. On a GPU it then takes one module at a time,
unless device_update.py is taught it too. `state_values` in planning/forecast.py counts
the state before any worker starts, and has to agree with `state_sizes`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from raymt.config.schema import TrainSettings
from raymt.errors import RaymtError
from raymt.model.forward import compute_dtype
from raymt.model.kernels.cpu_matmul import fastest_matmul
from raymt.model.parameters import Layout, ParameterSpec, size_of
from raymt.training.collectives import World
from raymt.training.deepspeed_kernels import deepspeed_kernel
from raymt.training.muon import Partition, orthogonalise

BETAS = (0.9, 0.98)
EPSILON = 1e-8
MUON_MOMENTUM = 0.9
MUON_SCALE = 0.2  # the root mean square of an update, as AdamW's is (Liu et al. 2025)
GROUP_VALUES = 1 << 27  # weights that a GPU updates together, which bounds the scratch space

STEPS = "steps"  # the key of a module's number of updates, beside its state vectors

OptimiserState = Mapping[str, Tensor]  # one module's flat fp32 vectors, by name


def clip_gradient(grad: Tensor, norm: float, max_norm: float) -> Tensor:
    """Scale a gradient of the norm `norm` down to `max_norm` in place. 0 turns clipping off."""
    return grad.mul_(max_norm / norm) if 0 < max_norm < norm else grad


class BaseOptimiser(ABC):
    """A rule that updates one module's weights from their gradient.

    One instance serves all of a worker's modules, and must remember nothing between calls. It
    declares the state that it needs, and each `Module` keeps, offloads and saves its own. So a
    module's update is the same on any worker.
    """

    name: str  # as the `started` event reports it
    on_host = False  # whether `update` gets its tensors in host memory, whatever the device

    @abstractmethod
    def state_sizes(self, layout: Layout) -> dict[str, int]:
        """Return the name and the length of each state vector, for a module of this layout.

        The vectors are fp32 and start as zeros. They may have any length, including 0. Their names
        are their keys in checkpoints, and must not be `weights` or `steps`.
        """

    @abstractmethod
    def update(
        self,
        layout: Layout,
        weights: Tensor,
        grad: Tensor,
        state: OptimiserState,
        steps_done: int,
        rate: float,
    ) -> None:
        """Update a module's `weights` and `state` in place, with the learning rate `rate`.

        `weights` and `grad` have the shape (size_of(layout),). `unflatten(weights, layout)` gives
        views of the module's matrices and vectors by name. It does so for a state vector too, given
        the part of the layout that the vector covers.

        `grad` is already summed over replicas and clipped, and may be overwritten. `steps_done`
        counts this module's earlier updates, which may be fewer than the run's steps.
        """

    def state_bytes(self, layout: Layout) -> int:
        """Return the memory that the state of a module of this layout takes."""
        return torch.float32.itemsize * sum(self.state_sizes(layout).values())


class AdamW(BaseOptimiser):
    """AdamW through a library's kernel. All have the same state, so any resumes a checkpoint."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        self.moments = ["mean", "square", *(["largest_square"] if settings.amsgrad else [])]

    def state_sizes(self, layout: Layout) -> dict[str, int]:
        return dict.fromkeys(self.moments, size_of(layout))

    @abstractmethod
    def compute_directions(
        self, grads: Tensor, states: Sequence[OptimiserState], is_skipped: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Advance several modules' moments and `STEPS`, without reading from the device.

        `grads` is [modules, size], and zero if the scalar `is_skipped` is 1, in which case the
        states stay as they are. Return the updates [modules, size] for a learning rate of 1 and no
        weight decay, and any factors [modules] that they are still to be multiplied by.
        """


class TorchAdamW(AdamW):
    """AdamW through torch's fused kernel, with AMSGrad if the settings ask for it."""

    name = "torch"

    def update(
        self,
        layout: Layout,
        weights: Tensor,
        grad: Tensor,
        state: OptimiserState,
        steps_done: int,
        rate: float,
    ) -> None:
        states = [{**state, STEPS: torch.full((), float(steps_done), device=weights.device)}]
        self._launch_kernel(
            [weights], [grad], states, lr=rate, weight_decay=self._settings.weight_decay
        )

    def compute_directions(
        self, grads: Tensor, states: Sequence[OptimiserState], is_skipped: Tensor
    ) -> tuple[Tensor, None]:
        directions = torch.zeros_like(grads)
        options = {"lr": -1.0, "weight_decay": 0.0, "found_inf": is_skipped}
        self._launch_kernel(directions.unbind(), grads.unbind(), states, **options)
        return directions, None

    def _launch_kernel(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[OptimiserState],
        **options: Any,
    ) -> None:
        amsgrad = self._settings.amsgrad
        adamw(
            list(weights),
            list(grads),
            [state["mean"] for state in states],
            [state["square"] for state in states],
            [state["largest_square"] for state in states] if amsgrad else [],
            [state[STEPS] for state in states],
            fused=True,
            amsgrad=amsgrad,
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=EPSILON,
            maximize=False,
            **options,
        )


class DeepSpeedAdamW(AdamW):
    """AdamW through DeepSpeed's `FusedAdam`, or its `DeepSpeedCPUAdam` for offloaded modules."""

    def __init__(self, settings: TrainSettings, device: torch.device, offloaded: bool) -> None:
        super().__init__(settings)
        self.on_host = offloaded
        self.name = "DeepSpeedCPUAdam" if offloaded else "FusedAdam"
        with deepspeed_kernel("CPUAdamBuilder" if offloaded else "FusedAdamBuilder", device):
            from deepspeed.ops import adam

            self._adam: Any = getattr(adam, self.name)([torch.zeros(1)], betas=BETAS)

    def update(
        self,
        layout: Layout,
        weights: Tensor,
        grad: Tensor,
        state: OptimiserState,
        steps_done: int,
        rate: float,
    ) -> None:
        # The bias correction is folded into the rate. DeepSpeed's CPU kernel keeps running powers
        # of the betas, whose rounding would depend on which modules a worker updated before.
        root = math.sqrt(1 - BETAS[1] ** (steps_done + 1))
        correction = root / (1 - BETAS[0] ** (steps_done + 1))
        self._launch_kernel(
            *([weights.detach()], [grad], [state], steps_done),
            lr=rate * correction,
            eps=EPSILON * root,
            weight_decay=self._settings.weight_decay / correction,
        )

    def compute_directions(
        self, grads: Tensor, states: Sequence[OptimiserState], is_skipped: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Work around a kernel that takes all of its scalars from the host, and never skips.

        Epsilon is added before the bias correction, as in section 2 of Kingma and Ba (2015), which
        shows only in a module's first few hundred updates. A skipped step's zero gradient decays
        the moments, and that is undone.
        """
        directions, steps = torch.zeros_like(grads), [state[STEPS] for state in states]
        options = {"lr": -1.0, "eps": EPSILON, "weight_decay": 0.0}
        self._launch_kernel(directions.unbind(), grads.unbind(), states, 0, **options)
        for moment, beta in zip(self.moments, BETAS, strict=True):
            torch._foreach_mul_([state[moment] for state in states], (1 / beta) ** is_skipped)
        counts = torch.stack(steps).add_(1)
        torch._foreach_copy_(steps, (counts - is_skipped).unbind())
        return directions, (1 - BETAS[1] ** counts).sqrt() / (1 - BETAS[0] ** counts)

    def _launch_kernel(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[OptimiserState],
        steps_done: int,
        **options: float,
    ) -> None:
        for parameter, grad, state in zip(weights, grads, states, strict=True):
            parameter.grad = grad
            moments = {"exp_avg": state["mean"], "exp_avg_sq": state["square"]}
            self._adam.state[parameter] = {"step": steps_done, **moments}
        self._adam.param_groups[0].update(params=list(weights), bias_correction=False, **options)
        self._adam.step()
        self._adam.state.clear()
        self._adam.param_groups[0]["params"] = []


class Muon(BaseOptimiser):
    """Muon for a module's hidden matrices, and the given AdamW for all its other values.

    Both take the same learning rate and weight decay. Matrices of one shape are orthogonalised as a
    batch, on the worker's device even if the module is offloaded, and in the run's precision.
    """

    def __init__(self, settings: TrainSettings, adam: AdamW, device: torch.device) -> None:
        self._settings, self.adam, self._device = settings, adam, device
        self.dtype = compute_dtype(settings.precision, device)
        self.name, self.on_host = f"Muon and {adam.name}", adam.on_host

    def state_sizes(self, layout: Layout) -> dict[str, int]:
        others = sum(part.stop - part.start for part in Partition.of(layout).others)
        return self.adam.state_sizes(_vector(others)) | {"momentum": size_of(layout) - others}

    @fastest_matmul()
    def update(
        self,
        layout: Layout,
        weights: Tensor,
        grad: Tensor,
        state: OptimiserState,
        steps_done: int,
        rate: float,
    ) -> None:
        partition = Partition.of(layout)
        if not partition.batches:
            self.adam.update(layout, weights, grad, state, steps_done, rate)
            return
        places = [weights[part] for part in partition.others]
        others, others_grad = torch.cat(places), torch.cat([grad[p] for p in partition.others])
        self.adam.update(_vector(len(others)), others, others_grad, state, steps_done, rate)
        torch._foreach_copy_(places, others.split([len(place) for place in places]))

        sizes = [math.prod(shape) * len(offsets) for shape, offsets in partition.batches]
        momenta = state["momentum"].split(sizes)
        for (shape, offsets), momentum in zip(partition.batches, momenta, strict=True):
            parts = [slice(offset, offset + math.prod(shape)) for offset in offsets]
            batch = torch.cat([grad[part] for part in parts])
            momentum.lerp_(batch, 1 - MUON_MOMENTUM)
            batch.lerp_(momentum, MUON_MOMENTUM)  # Nesterov's look-ahead
            steps = orthogonalise(batch.to(self._device).view(-1, *shape), self.dtype)
            matrices = [weights[part] for part in parts]
            torch._foreach_mul_(matrices, 1 - rate * self._settings.weight_decay)
            size = rate * MUON_SCALE * math.sqrt(max(shape))
            torch._foreach_add_(matrices, steps.to(weights).flatten(1).unbind(), alpha=-size)


def _vector(size: int) -> Layout:
    return {"values": ParameterSpec((size,))}


def choose_optimiser(
    kernels: str, settings: TrainSettings, world: World, offloaded: bool
) -> tuple[BaseOptimiser, str | None]:
    """Return the run's optimiser, and a warning if `cluster.kernels=auto` fell back to torch's.

    Every rank must call it. All ranks get the same optimiser, since replicas would otherwise drift.
    """
    adam, warning = choose_adamw(kernels, settings, world, offloaded)
    return Muon(settings, adam, world.device) if settings.optimiser == "muon" else adam, warning


def choose_adamw(
    kernels: str, settings: TrainSettings, world: World, offloaded: bool
) -> tuple[AdamW, str | None]:
    """Return the AdamW that `cluster.kernels` asks for, as `choose_optimiser` does."""
    if kernels == "torch" or (kernels == "auto" and world.device.type == "cpu"):
        return TorchAdamW(settings), None
    optimiser, own_problem = _try_deepspeed(settings, world.device, offloaded)
    problem = next(filter(None, world.gather(own_problem)), None)
    if optimiser and not problem:
        return optimiser, None
    if kernels == "deepspeed":
        raise RaymtError(
            f"DeepSpeed's optimiser is not available: {problem}. It builds with g++ and, for GPUs, "
            "a CUDA toolkit of torch's version. Install those, or set cluster.kernels=torch."
        )
    warning = f"DeepSpeed's optimiser is not available ({problem}); using torch's."
    return TorchAdamW(settings), warning


def _try_deepspeed(
    settings: TrainSettings, device: torch.device, offloaded: bool
) -> tuple[DeepSpeedAdamW | None, str | None]:
    """Return DeepSpeed's optimiser, or else the reason why this worker cannot have it."""
    if settings.amsgrad:
        return None, "it has no AMSGrad"
    try:
        return DeepSpeedAdamW(settings, device, offloaded), None
    except Exception as error:
        first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        return None, first_line[:160].rstrip(". ") or type(error).__name__
