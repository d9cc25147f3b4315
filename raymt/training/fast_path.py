"""Choose the fastest way to run a step that passes its start-up check on every worker.

That is the packed path or the plain one, CUDA graphs or eager launches, an update on the device or
from the host, and the number of tokens that a pack may hold.
"""

import dataclasses
import os
import subprocess
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from raymt.config.schema import ModelSettings, TrainSettings
from raymt.errors import RaymtError
from raymt.model.backbones.transformer import Transformer
from raymt.model.cuda_graphs import CudaGraphPool, PoolFactory
from raymt.model.kernels.cpu import CpuKernels
from raymt.model.parameters import size_of
from raymt.model.paths.agreement import compare_paths
from raymt.model.paths.packed import PackedPath
from raymt.model.paths.plain import PlainPath, TrainingPath
from raymt.model.paths.staging import STAGED_BYTES
from raymt.planning.pack_size import cpu_room, pack_limit
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.module import Module
from raymt.training.optimisers import GROUP_VALUES, AdamW, BaseOptimiser, Muon

if TYPE_CHECKING:
    from raymt.training.device_update import DeviceUpdater

TRACEBACKS = "RAYMT_KERNEL_TRACEBACKS"  # set this variable to see a failed check's traceback

_GPU_SHARE = 0.8  # the share that packs may take, of the memory that the modules leave free
_GRAD_BYTES, _CAST_BYTES = 4, 2  # for each weight: its fp32 gradient and its bf16 copy
_UPDATE_BYTES = 8  # of scratch space, for each weight of the modules that are updated together
_CHECK_PIECES = 4096 + 19  # more than one block of the loss's kernel, and in need of padding


@dataclass(frozen=True)
class Packing:
    """The path on which a worker runs its micro-batches. It is the same on all workers."""

    tokens: int  # the most in a pack, on either side; 0 asks for the plain path
    plain: PlainPath
    packed: PackedPath | None = None
    problem: str | None = None  # why there is no packed path, if one was wanted
    create_pool: PoolFactory | None = None  # for CUDA graphs, unless their check failed
    graph_problem: str | None = None  # how it failed

    @property
    def path(self) -> TrainingPath:
        return self.packed if self.packed and self.tokens else self.plain

    @property
    def uses_graphs(self) -> bool:
        return self.path is self.packed and self.create_pool is not None

    @property
    def warning(self) -> str | None:
        """The message for the user, if the packed path or its CUDA graphs cannot be used."""
        if self.graph_problem:
            return (
                f"CUDA graphs are not used, because {self.graph_problem}. All workers launch their "
                "kernels eagerly, which is slower."
            )
        if not (self.problem and self.tokens):
            return None
        return (
            f"The fast path is not used, because {self.problem}. All workers take the plain path, "
            "which is slower. Run `raymt doctor` to see how to mend it."
        )

    def max_microbatches(self, settings: TrainSettings) -> int:
        """Return the largest number of micro-batches in a pack."""
        return max(1, self.tokens // settings.batch_tokens) if self.path is self.packed else 1


def choose_packing(
    plan: TrainPlan, world: World, dtype: torch.dtype, held: Iterable[str], optimiser: BaseOptimiser
) -> Packing:
    """Choose the path and the size of packs. Every rank must call it, and all agree.

    The packed path is taken only if its check passes on every worker, and the worker with the least
    free memory sets the size. `held` names this worker's modules.
    """
    backbone, device = plan.architecture.backbone, world.device
    plain, asked = PlainPath(backbone, device, dtype), plan.cluster.pack_tokens
    create_pool = get_pool_factory(device)
    if asked == 0 or not isinstance(backbone, Transformer):
        return Packing(0, plain, create_pool=create_pool)
    pieces = max(plan.architecture.sizes.values())
    model = backbone.settings, pieces, device, dtype, plan.architecture.widest_adapter
    problem = check_fast_path(*model)
    graph_problem = check_fast_path(*model, create_pool) if create_pool and not problem else None
    room = cpu_room() if device.type == "cpu" else _gpu_room(plan, device, held, optimiser)
    own = pack_limit(backbone, dtype.itemsize, room, device.type) if asked == "auto" else asked
    problems, graph_problems, limits = zip(
        *world.gather([problem, graph_problem, own]), strict=True
    )
    if problem := next(filter(None, problems), None):
        return Packing(min(limits), plain, problem=problem)
    if graph_problem := next(filter(None, graph_problems), None):
        create_pool = None
    packed = packed_path(backbone, device, dtype, create_pool)
    return Packing(min(limits), plain, packed, None, create_pool, graph_problem)


def get_pool_factory(device: torch.device) -> PoolFactory | None:
    """Return what creates pools of CUDA graphs, if the device has those."""
    return CudaGraphPool if device.type == "cuda" else None


def has_gpu_kernels(device: torch.device) -> bool:
    """Return whether the device runs the Triton kernels, which only torch's GPU builds bring."""
    return device.type != "cpu"


def packed_path(
    backbone: Transformer,
    device: torch.device,
    dtype: torch.dtype,
    create_pool: PoolFactory | None = None,
) -> PackedPath:
    """Build the packed path for this device. With `create_pool`, it replays CUDA graphs."""
    if not has_gpu_kernels(device):
        return PackedPath(backbone, CpuKernels(device, dtype))
    from raymt.model.kernels.gpu import GpuKernels
    from raymt.model.paths.graphed import GraphedPath

    if create_pool:
        return GraphedPath(backbone, GpuKernels(device, dtype), create_pool)
    return PackedPath(backbone, GpuKernels(device, dtype))


def choose_updater(
    plan: TrainPlan,
    world: World,
    modules: Mapping[str, Module],
    optimiser: BaseOptimiser,
    packing: Packing,
) -> tuple["DeviceUpdater | None", str | None]:
    """Return what updates the trainable `modules` on a GPU, or a warning if its check failed.

    Every rank must call it. Offloaded modules pass through the host anyway, and need none.
    `cluster.pack_tokens=0` turns it off too, so that this one setting avoids all Triton kernels.
    """
    is_enabled, device = plan.cluster.offload == "none" and plan.cluster.pack_tokens, world.device
    if not (is_enabled and has_gpu_kernels(device) and isinstance(optimiser, AdamW | Muon)):
        return None, None
    arguments = optimiser, plan.settings, device, packing.create_pool

    def check_updates() -> str | None:
        from raymt.training.device_update import compare_updates

        return compare_updates(*arguments)

    if problem := next(filter(None, world.gather(_run_check(check_updates, device))), None):
        return None, (
            f"Updating on the device is not used, because {problem}. All workers update one "
            "module at a time from the host, which is slower."
        )
    from raymt.training.device_update import DeviceUpdater

    return DeviceUpdater(modules, *arguments), None


def _gpu_room(
    plan: TrainPlan, device: torch.device, held: Iterable[str], optimiser: BaseOptimiser
) -> float:
    """Return the bytes of GPU memory that the activations of packs may take.

    Resident weights are on the device already. Their gradients, their casts, the optimiser's
    state and the graphs' staging buffers are still to be allocated. The graphs' pools hold the
    activations, and so are part of the result.
    """
    torch.cuda.empty_cache()
    offloaded = plan.cluster.offload != "none"
    # Offloading holds one step's modules, and the next step's weights.
    names = set(held) & (plan.modules_in(0) | plan.modules_in(1)) if offloaded else set(held)
    to_come = _CAST_BYTES * sum(plan.sizes[name] for name in names)
    for name in names & plan.trainable:
        to_come += _GRAD_BYTES * plan.sizes[name]
        to_come += optimiser.state_bytes(plan.architecture.layout(name))
    # Generated layers, their cast and their gradient last for the whole step.
    architecture, tasks = plan.architecture, plan.schedule.tasks_in(0)
    generated = {h for task in tasks for h in architecture.halves(task.direction) if h.context}
    to_come += 10 * sum(size_of(architecture.layer_layouts[half.side]) for half in generated)
    # Staging holds one direction, whose embedding each side copies.
    directions = {task.direction for task in plan.tasks}
    halves = (architecture.halves(direction) for direction in directions)
    sizes = (sum(plan.sizes[name] for half in pair for name in half.modules) for pair in halves)
    to_come += STAGED_BYTES * max(sizes)
    updated = [plan.sizes[name] for name in names & plan.trainable]
    to_come += _UPDATE_BYTES * max([min(sum(updated), GROUP_VALUES), *updated])
    return _GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - to_come)


def check_fast_path(
    settings: ModelSettings,
    vocabulary: int,
    device: torch.device,
    dtype: torch.dtype,
    adapter_width: int = 0,
    create_pool: PoolFactory | None = None,
) -> str | None:
    """Compare the packed path with the plain one, and return what is wrong, if anything.

    The model has the run's widths and few layers, so this also compiles the run's kernels. With
    `create_pool`, the result that is compared comes from replayed CUDA graphs.
    """
    few = dataclasses.replace(
        settings, encoder_layers=1, decoder_layers=2, encoder_sharing=(), decoder_sharing=()
    )
    pieces = min(vocabulary, _CHECK_PIECES)

    def check_paths() -> str | None:
        packed = packed_path(Transformer(few), device, dtype, create_pool)
        problem = compare_paths(packed, pieces, adapter_width, is_replayed=create_pool is not None)
        return packed.capture_error or problem

    return _run_check(check_paths, device)


def _run_check(check: Callable[[], str | None], device: torch.device) -> str | None:
    """Return the problem that `check` reports, or else the error that it raises."""
    try:
        return check()
    except Exception as error:
        cause = _summarise(error)
        if os.environ.get(TRACEBACKS):
            traceback.print_exc()
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:  # after a bad memory access, this process can never use the GPU again
        raise RaymtError(
            f"The fast path crashed the GPU in its start-up check ({cause}). Nothing was trained. "
            "Run again with cluster.pack_tokens=0, for the plain path."
        ) from None
    return f"it does not build or run ({cause})"


def _summarise(error: Exception) -> str:
    """Return an error's first line or, for Triton's compiler, the last, after the source code."""
    kind, lines = type(error).__name__, str(error).strip().splitlines() or [""]
    if isinstance(error, subprocess.CalledProcessError):
        return "the C compiler failed; Triton needs Python's headers, as in python3-dev"
    return f"{kind}: {lines[-1 if kind == 'CompilationError' else 0].strip()[:160]}"
