"""The packed path, replayed as CUDA graphs that all languages share.

A graph reads its weights from staging buffers and its text from an index buffer, so it depends only
on the modules' shapes and the pack's row counts. Each half has one graph for its forward pass and
one for its backward pass, since the workers exchange states between those.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from raymt.model.backbones.base import SIDES, Backbone, Side
from raymt.model.backbones.positions import round_table_length
from raymt.model.cuda_graphs import GraphPool, PoolFactory, Replay, describe_capture_error
from raymt.model.device import count_allocated_bytes
from raymt.model.dropout import Dropout
from raymt.model.kernels.gpu import GpuKernels, get_loss_scalars
from raymt.model.paths.packed import PackedPath, get_output_layer
from raymt.model.paths.plain import DecoderBackward, EncoderBackward
from raymt.model.paths.sentences import (
    SMALLEST_BUCKET,
    PackedRows,
    RowIndices,
    Sentences,
    bucket,
    pin_for,
)
from raymt.model.paths.staging import StagedHalf, Staging
from raymt.model.paths.weights import FlatHalf

# A pack is padded to the next larger shape that has graphs, until its own shape has occurred this
# often, and for good once a worker has graphs for MAX_SHAPES shapes.
OCCURRENCES_TO_CAPTURE = 3
MAX_SHAPES = 256

_HEADROOM = 9 / 8  # a slot's capacity, relative to the pack that made it grow


class _StaticRows(NamedTuple):
    rows: int
    max_length: int
    indices: RowIndices


class _Buffers(NamedTuple):
    """The inputs and outputs of a half's two graphs. An encoder has no target."""

    source: PackedRows
    target: PackedRows
    states: Tensor  # [source rows, width]
    states_grad: Tensor


# Launches a half's forward pass, and returns the function that launches its backward pass.
_Program = Callable[[_Buffers], Callable[[], object]]


@dataclass
class _Graphs:
    """A half's forward and backward pass for one shape."""

    forward: Replay
    backward: Replay | None
    buffers: _Buffers
    index_matrices: list[Tensor]  # of the source and of the target
    activation_bytes: list[int]  # one entry, which the forward pass sets


class _Slot:
    """The memory of one half in flight, which its graphs for all shapes share."""

    def __init__(self, path: "GraphedPath", capacity: int, pool: GraphPool) -> None:
        self.capacity, self.pool = capacity, pool
        self.graphs: dict[Hashable, dict[tuple[int, ...], _Graphs]] = {}  # by program, then rows
        self.occurrences: Counter[Hashable] = Counter()  # of the shapes that have no graphs
        self.in_flight: _Graphs | None = None  # between the forward and the backward pass
        size, width = prod(RowIndices.get_shape(capacity)), path.backbone.settings.width
        self._indices = torch.zeros(2, size, dtype=torch.int32, device=path.device)
        self._states = torch.zeros(2, capacity, width, dtype=path.dtype, device=path.device)

    def view_buffers(self, rows: Sequence[int], max_length: int) -> tuple[_Buffers, list[Tensor]]:
        """Return the buffers for each text's row count, and the texts' index matrices."""
        shapes = [RowIndices.get_shape(count) for count in rows]
        matrices = [self._indices[n, : prod(shape)].view(shape) for n, shape in enumerate(shapes)]
        texts = [
            _StaticRows(count, max_length, RowIndices.from_matrix(matrix))
            for count, matrix in zip(rows, matrices, strict=True)
        ]
        return _Buffers(texts[0], texts[-1], *self._states[:, : rows[0]]), matrices

    def clear_buffers(self) -> None:
        """Make the buffers describe filler rows alone."""
        self._indices.zero_()
        self._states.zero_()


class GraphedPath(PackedPath):
    """Computes what `PackedPath` does, with a few launches for each half.

    After a capture has failed, `capture_error` says why, and all later packs are launched eagerly.
    """

    def __init__(self, backbone: Backbone, kernels: GpuKernels, create_pool: PoolFactory) -> None:
        super().__init__(backbone, kernels)
        self._compute_loss, self._create_pool = kernels.compute_loss, create_pool
        self._staging = {side: Staging(self.dtype, self.device) for side in SIDES}
        self._slots: dict[Side, list[_Slot]] = {side: [] for side in SIDES}
        self._loss = torch.zeros((), device=self.device)
        self._loss_scalars = torch.ones(3, device=self.device)

    def count_shapes(self) -> int:
        """Return the number of shapes that have graphs, over all slots and programs."""
        slots = [slot for side in SIDES for slot in self._slots[side]]
        return sum(len(by_rows) for slot in slots for by_rows in slot.graphs.values())

    def count_allocated_bytes(self) -> int:
        """Return the activations of the halves in flight. A replay allocates nothing."""
        graphs = [slot.in_flight for side in SIDES for slot in self._slots[side]]
        return sum(sum(one.activation_bytes) for one in graphs if one)

    def prepare(self, half: FlatHalf, decoding: bool) -> None:
        """Do nothing, since weights are cast as they are staged."""

    def encode(
        self, half: FlatHalf, source: PackedRows, dropouts: Sequence[Dropout]
    ) -> tuple[Tensor, EncoderBackward]:
        assert isinstance(source, Sentences)
        staged, rate = self._staging["encoder"].assign_buffers(half), dropouts[0].rate
        staged_half, encode = staged.half, super().encode

        def launch_forward(buffers: _Buffers) -> Callable[[], object]:
            states, backward = encode(staged_half, buffers.source, [Dropout(rate)])
            buffers.states.copy_(states)
            return lambda: backward(buffers.states_grad)

        if not (
            loaded := self._try_load_pack(
                "encoder", staged, [source], launch_forward, rate, staged.is_trainable
            )
        ):
            return super().encode(half, source, dropouts)
        slot, graphs = loaded
        graphs.forward()

        def backward(grad: Tensor) -> None:
            staged.load(is_decoder=False)  # another pack's encoder may have run since
            _copy_rows(graphs.buffers.states_grad, grad)
            self._replay_backward(slot, staged)

        return graphs.buffers.states[: source.rows].clone(), backward

    def decode(
        self,
        half: FlatHalf,
        states: Tensor,
        source: Sentences,
        target: Sentences,
        dropouts: Sequence[Dropout],
        states_need_grad: bool,
        smoothing: float,
        scale: float,
    ) -> tuple[Tensor, DecoderBackward]:
        staged, rate = self._staging["decoder"].assign_buffers(half), dropouts[0].rate
        staged_half = staged.half

        def launch_forward(buffers: _Buffers) -> Callable[[], object]:
            outputs, backward = self.run_decoder_layers(
                *(staged_half, buffers.states, buffers.source, buffers.target),
                *([Dropout(rate)], states_need_grad),
            )
            projection, bias = get_output_layer(staged_half, self.dtype)
            loss, grad = self._compute_loss(
                outputs, projection, buffers.target, smoothing, self._loss_scalars, bias
            )
            self._loss.copy_(loss)

            def launch_backward() -> None:
                if (states_grad := backward(grad)) is not None:
                    buffers.states_grad.copy_(states_grad)

            return launch_backward

        constants = rate, smoothing, states_need_grad
        texts = [source, target]
        if not (loaded := self._try_load_pack("decoder", staged, texts, launch_forward, constants)):
            arguments = dropouts, states_need_grad, smoothing, scale
            return super().decode(half, states, source, target, *arguments)
        slot, graphs = loaded
        pieces = len(half.output.values) // self.backbone.settings.width
        scalars = pin_for(get_loss_scalars(scale, pieces, target), self.device)
        self._loss_scalars.copy_(scalars, non_blocking=True)
        _copy_rows(graphs.buffers.states, states)
        graphs.forward()

        def backward() -> Tensor | None:
            self._replay_backward(slot, staged)
            return graphs.buffers.states_grad[: source.rows].clone() if states_need_grad else None

        return self._loss.clone(), backward

    def _replay_backward(self, slot: _Slot, staged: StagedHalf) -> None:
        assert slot.in_flight and slot.in_flight.backward
        slot.in_flight.backward()
        slot.in_flight = None
        staged.add_gradients()

    def _try_load_pack(
        self,
        side: Side,
        staged: StagedHalf,
        texts: Sequence[Sentences],
        program: _Program,
        constants: Hashable,
        has_backward: bool = True,
    ) -> tuple[_Slot, _Graphs] | None:
        """Find or capture the graphs for a pack, and copy its weights and text into their buffers.

        `constants` are the values besides the staging buffers on which `program` depends. Return
        None if this capture or an earlier one has failed.
        """
        if self.capture_error:
            return None
        rows = tuple(text.rows for text in texts)
        slot = self._get_free_slot(side, max(rows))
        max_length = round_table_length(texts[-1].max_length) - 1
        staged.load(is_decoder=side == "decoder")
        by_rows = slot.graphs.setdefault(key := (staged.key, constants, max_length), {})
        shapes = []
        if not by_rows:
            # A small eager run compiles the kernels. The largest shape is then captured first, so
            # that all others fit in the blocks that it leaves in the pool.
            slot.clear_buffers()
            program(slot.view_buffers([SMALLEST_BUCKET] * len(rows), max_length)[0])()
            staged.clear_gradients()
            torch.cuda.empty_cache()  # a capture cannot free the blocks cached outside its pool
            shapes.append((slot.capacity,) * len(rows))
        is_new = rows not in by_rows and rows not in shapes
        if is_new and self.count_shapes() + len(shapes) < MAX_SHAPES:
            slot.occurrences[key, rows] += 1
            shapes += [rows] if slot.occurrences[key, rows] >= OCCURRENCES_TO_CAPTURE else []
        try:
            for shape in shapes:
                by_rows[shape] = self._capture_graphs(
                    slot, program, shape, max_length, has_backward
                )
        except RuntimeError as error:
            self.capture_error = describe_capture_error(error)
            self._slots = {side: [] for side in SIDES}  # a half in flight keeps its own slot alive
            return None
        if rows not in by_rows:
            rows = min((shape for shape in by_rows if all(map(operator.ge, shape, rows))), key=sum)
        graphs = by_rows[rows]
        for text, count, matrix in zip(texts, rows, graphs.index_matrices, strict=True):
            matrix.copy_(pin_for(text.get_index_matrix(count), self.device), non_blocking=True)
        slot.in_flight = graphs if has_backward else None
        return slot, graphs

    def _get_free_slot(self, side: Side, rows: int) -> _Slot:
        """Return a slot with no half in flight. One that is too small is replaced."""
        slots = self._slots[side]
        index = next((n for n, slot in enumerate(slots) if not slot.in_flight), len(slots))
        if index == len(slots) or slots[index].capacity < rows:
            del slots[index : index + 1]  # before the new pool is allocated
            capacity = bucket(round(_HEADROOM * rows))
            slots.insert(index, _Slot(self, capacity, self._create_pool(self.device)))
        return slots[index]

    def _capture_graphs(
        self,
        slot: _Slot,
        program: _Program,
        rows: Sequence[int],
        max_length: int,
        has_backward: bool,
    ) -> _Graphs:
        (buffers, matrices), device = slot.view_buffers(rows, max_length), self.device
        pending: list[Callable[[], object]] = []  # the backward pass, which holds the activations
        activation_bytes = [0]

        def launch_forward() -> None:
            before = count_allocated_bytes(device)
            backward = program(buffers)
            activation_bytes[0] = count_allocated_bytes(device) - before
            if has_backward:
                pending.append(backward)

        forward = slot.pool.capture(launch_forward)
        backward = slot.pool.capture(lambda: pending.pop()()) if has_backward else None
        return _Graphs(forward, backward, buffers, matrices, activation_bytes)


def _copy_rows(buffer: Tensor, rows: Tensor) -> None:
    """Copy `rows` into a buffer, and zero any filler rows after them."""
    if len(rows) < len(buffer):
        buffer[len(rows) :].zero_()
    buffer[: len(rows)].copy_(rows)
