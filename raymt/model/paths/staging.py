"""Buffers at fixed addresses, into which any language's weights are copied for a CUDA graph."""

import dataclasses
import weakref
from collections.abc import Hashable

import torch

from raymt.model.parameters import EMBEDDING_TENSOR, Layout, size_of, unflatten
from raymt.model.paths.sentences import bucket
from raymt.model.paths.weights import FlatHalf, FlatWeights, Parameter

STAGED_BYTES = 10  # for each weight, at most: its fp32 value, its bf16 cast and its gradient

_VOCABULARY_BUCKETS_PER_OCTAVE = 4


class StagedWeights(FlatWeights):
    """A copy of one module at a time. Its gradient buffer is zero between backward passes."""

    def __init__(
        self, layout: Layout, is_trainable: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        # Hidden matrices are needed only in `dtype`, so `values` has just the other tensors.
        exact_layout = {name: spec for name, spec in layout.items() if not spec.hidden}
        self._cast = torch.zeros(size_of(layout), dtype=dtype, device=device)
        grad = torch.zeros(size_of(layout), device=device) if is_trainable else None
        super().__init__(layout, torch.zeros(size_of(exact_layout), device=device), grad)
        self._exact_indices = None
        if len(exact_layout) < len(layout):
            sizes = [spec.size for spec in layout.values()]
            starts = dict(zip(layout, [0, *torch.tensor(sizes).cumsum(0).tolist()], strict=False))
            parts = [starts[name] + torch.arange(spec.size) for name, spec in exact_layout.items()]
            self._exact_indices = torch.cat(parts).to(device)
        casts, values = unflatten(self._cast, layout), unflatten(self.values, exact_layout)
        grads = {} if grad is None else unflatten(grad, layout)
        self._views = {
            name: Parameter(values.get(name, cast), cast, grads.get(name))
            for name, cast in casts.items()
        }
        self._loaded: weakref.ref[FlatWeights] | None = None

    def parameters(self, dtype: torch.dtype) -> dict[str, Parameter]:
        return self._views

    def load(self, weights: FlatWeights, needs_cast: bool) -> None:
        """Copy `weights` here, unless they are the ones that were copied last."""
        if self._loaded and self._loaded() is weights:
            return
        self._loaded, size = weakref.ref(weights), len(weights.values)
        if self._exact_indices is None:
            self.values[:size].copy_(weights.values)
        else:
            torch.index_select(weights.values, 0, self._exact_indices, out=self.values)
        if needs_cast:
            self._cast[:size].copy_(weights.values)


class StagedHalf:
    """An encoder or a decoder, with a staging buffer for each of its modules."""

    def __init__(self, half: FlatHalf, pairs: list[tuple[FlatWeights, StagedWeights]]) -> None:
        self._pairs, self._original = pairs, half
        staged = dict(pairs)
        self.half = FlatHalf(
            layers=tuple(staged[part] for part in half.layers),
            embedding=staged[half.embedding],
            output=staged[half.output],
            output_bias=half.output_bias and staged[half.output_bias],
        )
        self.key = tuple(staged.values())  # equal for halves that can share a graph
        self.is_trainable = any(part.grad is not None for part in staged)

    def load(self, is_decoder: bool) -> None:
        """Copy the half's weights into the buffers. An input embedding needs no cast."""
        half = self._original
        for weights, staged in self._pairs:
            staged.load(weights, weights in half.layers or (is_decoder and weights is half.output))

    def add_gradients(self) -> None:
        """Move the staged gradients into the modules' buffers."""
        totals, parts = [], []
        for weights, staged in self._pairs:
            if weights.grad is not None and staged.grad is not None:
                totals.append(weights.grad)
                parts.append(staged.grad[: len(weights.grad)])
        if totals:
            torch._foreach_add_(totals, parts)
            self.clear_gradients()

    def clear_gradients(self) -> None:
        if grads := [staged.grad for _, staged in self._pairs if staged.grad is not None]:
            torch._foreach_zero_(grads)


class Staging:
    """One side's staging buffers: one for each role, shape and trainability among its modules.

    A table's rows are rounded up, so that languages with slightly different vocabularies share it.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._buffers: dict[Hashable, StagedWeights] = {}

    def assign_buffers(self, half: FlatHalf) -> StagedHalf:
        modules = dict.fromkeys([*half.layers, half.embedding, half.output, half.output_bias])
        pairs = [(part, self._get_buffer(role, part)) for role, part in enumerate(modules) if part]
        return StagedHalf(half, pairs)

    def _get_buffer(self, role: int, weights: FlatWeights) -> StagedWeights:
        layout, is_trainable = weights.layout, weights.grad is not None
        shape: tuple[int, ...] = weights.values.shape
        if table := layout.get(EMBEDDING_TENSOR):
            shape = bucket(table.shape[0], _VOCABULARY_BUCKETS_PER_OCTAVE), *table.shape[1:]
            layout = {EMBEDDING_TENSOR: dataclasses.replace(table, shape=shape)}
        key = role, tuple(layout), shape, is_trainable
        if key not in self._buffers:
            self._buffers[key] = StagedWeights(layout, is_trainable, self._dtype, self._device)
        return self._buffers[key]
