"""Weights together with their gradient buffers, in the forms that a training pass needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from raymt.model.parameters import Layout, Weights, unflatten


class Parameter(NamedTuple):
    """One tensor as the packed path's kernels take it."""

    value: Tensor  # in fp32
    cast: Tensor  # in the type that matrix products take
    grad: Tensor | None  # an fp32 buffer to add to, unless the parameter is frozen


class FlatWeights:
    """A module's or generated layers' flat weights for one update, with their gradient buffer."""

    def __init__(self, layout: Layout, values: Tensor, grad: Tensor | None = None) -> None:
        self.layout, self.values, self.grad = layout, values, grad
        self._parameters: dict[torch.dtype, dict[str, Parameter]] = {}

    @cached_property
    def leaves(self) -> Weights:
        """Named views, whose gradients autograd adds in place to the buffer."""
        views = unflatten(self.values, self.layout)
        if self.grad is None:
            return views
        leaves = {name: view.detach().requires_grad_() for name, view in views.items()}
        for name, grad in unflatten(self.grad, self.layout).items():
            leaves[name].grad = grad
        return leaves

    def parameters(self, dtype: torch.dtype) -> dict[str, Parameter]:
        """Return named views for the packed path. The whole vector is cast, and only once."""
        if dtype not in self._parameters:
            values = unflatten(self.values, self.layout)
            exact = dtype == self.values.dtype
            cast = values if exact else unflatten(self.values.to(dtype), self.layout)
            grads = {} if self.grad is None else unflatten(self.grad, self.layout)
            self._parameters[dtype] = {
                name: Parameter(value, cast[name], grads.get(name))
                for name, value in values.items()
            }
        return self._parameters[dtype]


@dataclass(frozen=True)
class FlatHalf:
    """An encoder or a decoder during one update."""

    layers: tuple[FlatWeights, ...]  # with any adapters; their tensors have different names
    embedding: FlatWeights
    output: FlatWeights  # if tied, the very same object as `embedding`, and so the same buffer
    output_bias: FlatWeights | None = None

    @property
    def leaves(self) -> Weights:
        """The layers' tensors for the plain path."""
        return {name: leaf for part in self.layers for name, leaf in part.leaves.items()}

    def parameters(self, dtype: torch.dtype) -> dict[str, Parameter]:
        """Return the layers' tensors for the packed path."""
        return {name: one for part in self.layers for name, one in part.parameters(dtype).items()}

    @property
    def trainable_share(self) -> float:
        """The share of the layers' weights that get a gradient."""
        sizes = [len(part.values) for part in self.layers if part.grad is not None]
        return sum(sizes) / sum(len(part.values) for part in self.layers)
