"""Update a GPU's resident modules without the host reading anything from the device.

Clipping, the skip of a non-finite step and the learning rate act inside two Triton kernels. Between
those, AdamW's kernel or Muon's orthogonalisation turns gradients into directions, for all modules
of one layout at once. The result is that of `Module.update`, to rounding.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raymt.config.schema import TrainSettings
from raymt.model.cuda_graphs import PoolFactory, Replay, describe_capture_error
from raymt.model.parameters import Layout, draw, linear_specs, norm_specs, size_of
from raymt.model.paths.sentences import to_device
from raymt.training import triton_update
from raymt.training.module import Module
from raymt.training.muon import Partition, orthogonalise
from raymt.training.optimisers import (
    GROUP_VALUES,
    MUON_MOMENTUM,
    MUON_SCALE,
    AdamW,
    Muon,
    clip_gradient,
)

_BLOCK = 2048  # values in a chunk
_TOLERANCE = 0.1  # of the start-up check, as a share of the weights' change; Muon runs in bf16


class Chunk(NamedTuple):
    """Consecutive values of a module's vector: one row of the kernels' table."""

    start: int  # in the module's weights and gradient
    length: int
    batch_start: int  # of the chunk's batch, in the module's state vector
    batch_size: int  # values, for one module
    offset: int  # in the batch
    longer_side: int  # of a Muon matrix, and otherwise 1


class _LayoutPlan:
    """How the modules of one layout are divided between AdamW and Muon."""

    def __init__(self, layout: Layout, uses_muon: bool, device: torch.device) -> None:
        size = size_of(layout)
        partition = Partition.of(layout) if uses_muon else Partition([], [slice(0, size)])
        self.max_modules = max(1, GROUP_VALUES // size)
        self.adam_size = sum(part.stop - part.start for part in partition.others)
        self.muon_size = size - self.adam_size
        self.batches = [(len(starts), *shape) for shape, starts in partition.batches]
        adam_spans, muon_spans, offset, batch_start = [], [], 0, 0
        for part in partition.others:
            length = part.stop - part.start
            adam_spans.append(Chunk(part.start, length, 0, self.adam_size, offset, 1))
            offset += length
        for shape, starts in partition.batches:
            length, longer_side = math.prod(shape), max(shape)
            batch = batch_start, length * len(starts)
            muon_spans += [
                Chunk(s, length, *batch, n * length, longer_side) for n, s in enumerate(starts)
            ]
            batch_start += length * len(starts)
        self.adam_chunks, self.muon_chunks = (
            to_device(np.array(list(_cut_into_chunks(spans)), np.int64), device)
            for spans in (adam_spans, muon_spans)
        )
        self.graphs: dict[int, Replay] = {}  # of the orthogonalisation, by the number of modules


def _cut_into_chunks(spans: Iterable[Chunk]) -> Iterator[tuple[int, ...]]:
    for start, length, batch_start, batch_size, offset, longer_side in spans:
        for n in range(0, length, _BLOCK):
            yield (
                start + n,
                min(_BLOCK, length - n),
                batch_start,
                batch_size,
                offset + n,
                longer_side,
            )


class DeviceUpdater:
    """Updates any subset of `modules`. With `create_pool`, Muon's products are CUDA graphs."""

    def __init__(
        self,
        modules: Mapping[str, Module],
        optimiser: AdamW | Muon,
        settings: TrainSettings,
        device: torch.device,
        create_pool: PoolFactory | None,
    ) -> None:
        self._modules, self._settings, self._device = modules, settings, device
        uses_muon = isinstance(optimiser, Muon)
        self._adam = optimiser.adam if isinstance(optimiser, Muon) else optimiser
        self._pool = create_pool(device) if create_pool else None
        self.capture_error: str | None = None  # after which new shapes are launched eagerly
        plans: dict[tuple[object, ...], _LayoutPlan] = {}
        self._plans: dict[str, _LayoutPlan] = {}  # by module
        for name, module in modules.items():
            key = tuple((tensor, spec.shape) for tensor, spec in module.layout.items())
            if key not in plans:
                plans[key] = _LayoutPlan(module.layout, uses_muon, device)
            self._plans[name] = plans[key]
        sizes = [plan.muon_size * len(names) for plan, names in self._group_modules(modules)]
        dtype = optimiser.dtype if isinstance(optimiser, Muon) else torch.float32
        self._matrices = torch.empty(max(sizes, default=0), dtype=dtype, device=device)

    def sort_gradients(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `grads` in the order that `update` needs, with equal layouts side by side."""
        return {name: grads[name] for _, names in self._group_modules(grads) for name in names}

    def update(
        self, grads: Mapping[str, Tensor], norms: Tensor, is_skipped: Tensor, rate: float
    ) -> None:
        """Clip the gradients and update their modules, unless the scalar `is_skipped` is 1.

        `grads` is a result of `sort_gradients`, and `norms` has their norms in the same order.
        """
        if not grads:
            return
        states = {name: self._modules[name].get_device_state() for name in grads}
        rate_on_device = torch.full((), rate, dtype=torch.float32, device=self._device)
        clip, weight_decay = self._settings.clip or math.inf, float(self._settings.weight_decay)
        first = 0
        for plan, names in self._group_modules(grads):
            rows = slice(first, first := first + len(names))
            vectors = [
                (self._modules[name].flat, grads[name], states[name].get("momentum", grads[name]))
                for name in names
            ]
            addresses = [[vector.data_ptr() for vector in row] for row in vectors]
            table = to_device(np.array(addresses, np.int64), self._device)
            scalars = norms[rows], is_skipped, float(clip)
            step = rate_on_device, is_skipped, weight_decay
            if plan.adam_size:
                chunks, shape = plan.adam_chunks, (len(names), plan.adam_size)
                grid, clipped = (len(chunks), len(names)), norms.new_empty(shape)
                triton_update.gather_gradients[grid](table, chunks, clipped, *scalars, None, _BLOCK)
                directions, factors = self._adam.compute_directions(
                    clipped, [states[name] for name in names], is_skipped
                )
                triton_update.apply_directions[grid](
                    table, chunks, directions, factors, *step, 1.0, _BLOCK
                )
            if plan.muon_size:
                grid = len(plan.muon_chunks), len(names)
                arguments = table, plan.muon_chunks, self._matrices
                triton_update.gather_gradients[grid](*arguments, *scalars, MUON_MOMENTUM, _BLOCK)
                self._orthogonalise_buffer(plan, len(names))
                triton_update.apply_directions[grid](*arguments, None, *step, MUON_SCALE, _BLOCK)

    def disable_graphs(self) -> None:
        self._pool = None
        for plan in self._plans.values():
            plan.graphs.clear()

    def _group_modules(self, names: Iterable[str]) -> list[tuple[_LayoutPlan, Sequence[str]]]:
        by_plan: dict[_LayoutPlan, list[str]] = {}
        for name in names:
            by_plan.setdefault(self._plans[name], []).append(name)
        return [
            (plan, group)
            for plan, members in by_plan.items()
            for group in batched(members, plan.max_modules)
        ]

    def _orthogonalise_buffer(self, plan: _LayoutPlan, module_count: int) -> None:
        """Orthogonalise the buffer's matrices. The first call for a shape runs eagerly."""
        if replay := plan.graphs.get(module_count):
            return replay()
        launch = partial(_orthogonalise_batches, self._matrices, plan.batches, module_count)
        launch()
        if self._pool:
            torch.cuda.empty_cache()  # a capture cannot free the blocks cached outside its pool
            try:
                plan.graphs[module_count] = self._pool.capture(launch)
            except RuntimeError as error:
                self._pool, self.capture_error = None, describe_capture_error(error)


def _orthogonalise_batches(
    buffer: Tensor, batches: Sequence[tuple[int, int, int]], module_count: int
) -> None:
    bounds = np.cumsum([0, *(module_count * math.prod(batch) for batch in batches)]).tolist()
    for (start, stop), (_, rows, columns) in zip(pairwise(bounds), batches, strict=True):
        matrices = buffer[start:stop].view(-1, rows, columns)
        matrices.copy_(orthogonalise(matrices, buffer.dtype))


def compare_updates(
    optimiser: AdamW | Muon,
    settings: TrainSettings,
    device: torch.device,
    create_pool: PoolFactory | None,
) -> str | None:
    """Return how `DeviceUpdater` differs from `Module.update` on two small modules, if it does."""
    layout = linear_specs("in", 32, 96) | norm_specs("norm", 96) | linear_specs("out", 96, 32)
    starts = {name: draw(layout, seed).to(device) for seed, name in enumerate("ab")}
    on_device, on_host = (
        {name: Module(layout, flat.clone(), optimiser, device) for name, flat in starts.items()}
        for _ in range(2)
    )
    updater = DeviceUpdater(on_device, optimiser, settings, device, create_pool)
    generator, rate = torch.Generator().manual_seed(0), 0.01 / max(1, settings.weight_decay)
    for size in (1.0, math.nan, 1e-3, 0.1):  # clipped, skipped, not clipped and clipped
        matrix = (size * torch.randn(2, size_of(layout), generator=generator)).to(device)
        grads, norms = dict(zip(starts, matrix, strict=True)), matrix.norm(dim=1)
        updater.update(grads, norms, norms.sum().isnan().float(), rate)
        for (name, grad), norm in zip(grads.items(), norms.tolist(), strict=True):
            if math.isfinite(norm):
                on_host[name].update(clip_gradient(grad, norm, settings.clip), rate)
    for name, start in starts.items():
        expected = on_host[name].flat
        error = ((on_device[name].flat - expected).norm() / (expected - start).norm()).item()
        if not error <= _TOLERANCE:
            return f"its weight update is off by {error:.0%}, and the tolerance is {_TOLERANCE:.0%}"
    return None
