"""The operations that the packed path is made of. Each device has its own set.

Activations are [rows, width] in the compute type, and the residual stream is in fp32. An operation
returns its result and a function for its backward pass, which may overwrite the gradient it gets.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raymt.config.schema import ModelSettings
from raymt.model.dropout import Dropout
from raymt.model.paths.sentences import PackedRows
from raymt.model.paths.weights import Parameter

Backward = Callable[[Tensor], Tensor]
# Takes the gradients of the normed output and of the new residual, if that is used later. Returns
# those of the old residual and of the branch.
NormBackward = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
# Takes the output's gradient, and returns those of the projections.
AttentionBackward = Callable[[Tensor], Sequence[Tensor]]


class Attention[Text: PackedRows](NamedTuple):
    """What the self-attention or the cross-attention of all of a half's layers has in common."""

    settings: ModelSettings
    queries: Text
    keys: Text
    causal: bool = False
    angles: tuple[Tensor, Tensor] | None = None  # rotary sines and cosines, [rows, head size]
    position_bias: Parameter | None = None  # [buckets, heads]


def split_projections(projections: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the queries, keys and values that lie in one tensor, or the last two in a second."""
    *first, last = projections
    return *first, *last.chunk(3 - len(first), -1)


class Kernels[Mask, Text: PackedRows](ABC):
    """The packed path's operations on one kind of device.

    A `Mask` says which values one use of dropout keeps. `Text` is what they need of the sentences.
    """

    bucketed: bool  # whether row counts must be rounded up

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    @abstractmethod
    def masks(self, dropouts: Sequence[Dropout], sentences: Text, width: int) -> Iterator[Mask]:
        """Yield a mask for each use of dropout. A micro-batch's part depends only on its seed."""

    @abstractmethod
    def embed(
        self,
        embedding: Parameter,
        sinusoids: Tensor,
        sentences: Text,
        mask: Mask,
        scale: float,
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Return dropout(embedding[inputs] * scale + sinusoids[positions]), in fp32."""

    @abstractmethod
    def add_norm(
        self,
        residual: Tensor,
        branch: tuple[Tensor, Parameter, Mask] | None,
        weight: Parameter,
        bias: Parameter | None,
        epsilon: float,
    ) -> tuple[Tensor, Tensor, NormBackward]:
        """Return residual + dropout(x + b) for a branch (x, b, mask), and that sum's norm.

        That is a layer norm or, with no `bias`, an RMS norm.
        """

    @abstractmethod
    def attend(
        self, attention: Attention[Text], projections: Sequence[Tensor], biases: Sequence[Parameter]
    ) -> tuple[Tensor, AttentionBackward]:
        """Compute attention within each sentence. Rotary positions overwrite `projections`.

        `split_projections` gives their queries, keys and values. `biases` are those of the linear
        layers that made them, whose gradients the backward pass adds up.
        """

    @abstractmethod
    def loss(
        self,
        outputs: Tensor,
        projection: Parameter,
        target: Text,
        smoothing: float,
        scale: float,
        bias: Parameter | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the summed negative log-likelihood, and the gradient of `outputs`.

        That is the gradient of `scale` times the smoothed loss. Those of the output layer's
        `projection` and `bias` are added to their buffers.
        """

    @abstractmethod
    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """Return a @ b."""

    @abstractmethod
    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """Add a @ b to `total`, which is in fp32."""

    @abstractmethod
    def project(self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        """Return x @ weight.T + bias, through a ReLU if asked."""

    @abstractmethod
    def add_bias_grad(self, grad: Tensor, total: Tensor | None, activated: Tensor | None) -> None:
        """Zero `grad` where a ReLU's output is zero, if given, and add its rows to `total`."""

    def backpropagate_relu(
        self, grad: Tensor, weight: Tensor, activated: Tensor, bias: Parameter
    ) -> Tensor:
        """Take `grad` back through a linear layer's `weight` and the ReLU before it.

        `activated` is the ReLU's output. The result's rows are added to the gradient of `bias`.
        """
        result = self.product(grad, weight)
        self.add_bias_grad(result, bias.grad, activated)
        return result

    def rotate(self, projection: Tensor, attention: Attention[Text], backward: bool) -> None:
        """Apply rotary positions in place to the queries and keys, or undo them for a gradient."""
        assert attention.angles
        half, sign = attention.settings.head_size // 2, -1 if backward else 1
        sin, cos = (table[:, None, :half] for table in attention.angles)
        heads = projection.view(len(projection), -1, 2 * half)[:, : 2 * attention.settings.heads]
        left, right = heads.chunk(2, 2)
        old_left = left.clone()
        left.mul_(cos).addcmul_(right, sin, value=-sign)
        right.mul_(cos).addcmul_(old_left, sin, value=sign)

    def linear(
        self, x: Tensor, weight: Parameter, bias: Parameter | None = None, relu: bool = False
    ) -> tuple[Tensor, Backward]:
        """Apply a linear layer, and return the result and its backward function.

        That function leaves the bias's gradient and the ReLU to the operation that follows the
        layer, which can fuse them with its own backward pass.
        """
        if bias is None:
            y = self.product(x, weight.cast.T)
        else:
            y = self.project(x, weight.cast, bias.cast, relu)

        def backward(grad: Tensor) -> Tensor:
            self.add_weight_grad(grad, x, weight)
            return self.product(grad, weight.cast)

        return y, backward

    def add_weight_grad(self, grad: Tensor, x: Tensor, weight: Parameter) -> None:
        """Add the gradient of a linear layer's weight to its buffer, unless it is frozen."""
        if weight.grad is not None:
            self.add_product(weight.grad, grad.T, x)
