"""The packed path's kernels for a CPU, built from torch's and numpy's operations."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise, repeat
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from raymt.model.backbones.attention import LONGEST_SHORT, short_attention
from raymt.model.dropout import Dropout
from raymt.model.forward import autocast
from raymt.model.kernels.cpu_matmul import add_product, product, suits_numpy
from raymt.model.kernels.interface import (
    Attention,
    AttentionBackward,
    Backward,
    Kernels,
    NormBackward,
    split_projections,
)
from raymt.model.kernels.padded_attention import attend_padded
from raymt.model.loss import smoothed_loss_gradient
from raymt.model.paths.sentences import Sentences
from raymt.model.paths.weights import Parameter

StoredMask = tuple[Tensor, float] | None  # a byte for each value, and the scale of the kept ones

# Takes the output's gradient, and writes those of the queries, keys and values.
WriteGrads = Callable[[Tensor, Sequence[Tensor]], None]

_aten = torch.ops.aten


class CpuKernels(Kernels[StoredMask, Sentences]):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.bucketed = dtype != torch.float32  # oneDNN compiles a bf16 product for each shape

    def masks(
        self, dropouts: Sequence[Dropout], sentences: Sentences, width: int
    ) -> Iterator[StoredMask]:
        """Yield the same masks that the plain path draws, without their padding."""
        if not (rate := dropouts[0].rate):
            yield from repeat(None)
        rows = [np.flatnonzero(mask) for mask in sentences.masks]
        while True:
            parts = [
                dropout.kept((mask.size, width)).take(own, 0)
                for dropout, mask, own in zip(dropouts, sentences.masks, rows, strict=True)
            ]
            parts.append(np.zeros((sentences.rows - sentences.count, width), bool))
            yield torch.from_numpy(np.concatenate(parts).view(np.uint8)), 1 / (1 - rate)

    def embed(
        self,
        embedding: Parameter,
        sinusoids: Tensor,
        sentences: Sentences,
        mask: StoredMask,
        scale: float,
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        tokens = sentences.indices.inputs.long()
        x = sinusoids.index_select(0, sentences.indices.positions)
        x.add_(embedding.value.index_select(0, tokens), alpha=scale)

        def backward(grad: Tensor) -> None:
            if embedding.grad is not None:
                embedding.grad.index_add_(0, tokens, _dropped(grad, mask), alpha=scale)

        return _dropped(x, mask), backward

    def add_norm(
        self,
        residual: Tensor,
        branch: tuple[Tensor, Parameter, StoredMask] | None,
        weight: Parameter,
        bias: Parameter | None,
        epsilon: float,
    ) -> tuple[Tensor, Tensor, NormBackward]:
        total, x_bias, mask = residual, None, None
        if branch:
            x, x_bias, mask = branch
            total = x.float().add_(x_bias.value)
            if mask:
                torch.addcmul(residual, total, _floats(mask[0]), value=mask[1], out=total)
            else:
                total += residual
        normed, norm_backward = (
            _layer_norm(total, weight, bias, epsilon) if bias else _rms_norm(total, weight, epsilon)
        )

        def backward(grad: Tensor, total_grad: Tensor | None) -> tuple[Tensor, Tensor]:
            residual_grad = norm_backward(grad.float())
            if total_grad is not None:
                residual_grad += total_grad
            x_grad = _dropped(residual_grad, mask)
            if x_bias:
                self.add_bias_grad(x_grad, x_bias.grad, None)
            return residual_grad, x_grad.to(self.dtype)

        return total, normed.to(self.dtype), backward

    def attend(
        self,
        attention: Attention[Sentences],
        projections: Sequence[Tensor],
        biases: Sequence[Parameter],
    ) -> tuple[Tensor, AttentionBackward]:
        if attention.angles:
            self.rotate(projections[0], attention, backward=False)
        if attention.position_bias:
            attended, write_grads = attend_padded(attention, projections[0])
        else:
            attended, write_grads = self._attend_by_runs(
                *(split_projections(projections), attention.queries, attention.keys),
                *(attention.settings.heads, attention.causal),
            )

        def backward(grad: Tensor) -> Sequence[Tensor]:
            grads = [torch.empty_like(projection) for projection in projections]
            write_grads(grad, split_projections(grads))
            if attention.angles:
                self.rotate(grads[0], attention, backward=True)
            for projection_grad, bias in zip(grads, biases, strict=True):
                self.add_bias_grad(projection_grad, bias.grad, None)
            return grads

        return attended, backward

    def _attend_by_runs(
        self,
        inputs: Sequence[Tensor],
        queries: Sentences,
        keys: Sentences,
        heads: int,
        causal: bool,
    ) -> tuple[Tensor, WriteGrads]:
        """Compute attention for each run of sentences that have the same lengths.

        Batches are sorted by length, so a pack has few such runs. A run's rows can be viewed as
        [sentences, heads, length, size], with no copy, no padding and no mask.
        """
        if inputs[0].dtype != torch.float32:
            return self._attend_in_fp32(inputs, queries, keys, heads, causal)
        attended, size = inputs[0].new_empty(inputs[0].shape), inputs[0].shape[1] // heads
        runs = _runs(queries, keys)

        def views(x: Tensor, side: int) -> list[Tensor]:
            stride, offset = x.stride(0), x.storage_offset()
            return [
                x.as_strided(
                    (count, heads, lengths[side], size),
                    (lengths[side] * stride, size, stride, 1),
                    offset + first[side] * stride,
                )
                for count, lengths, first in runs
            ]

        by_run = zip(*map(views, (*inputs, attended), (0, 1, 1, 0)), strict=True)
        backwards = [
            _attend_run(query, key, value, out, causal) for query, key, value, out in by_run
        ]

        def backward(grad: Tensor, grads: Sequence[Tensor]) -> None:
            by_run = zip(backwards, *map(views, (grad, *grads), (0, 0, 1, 1)), strict=True)
            for run_backward, own, *results in by_run:
                run_backward(own, results)

        return attended, backward

    def _attend_in_fp32(
        self,
        inputs: Sequence[Tensor],
        queries: Sentences,
        keys: Sentences,
        heads: int,
        causal: bool,
    ) -> tuple[Tensor, WriteGrads]:
        """Compute attention for bf16 inputs. Its small products are far faster in fp32."""
        counts = queries.count, keys.count, keys.count
        attended, exact_backward = self._attend_by_runs(
            [x.float() for x in inputs], queries, keys, heads, causal
        )
        attended[queries.count :] = 0

        def backward(grad: Tensor, grads: Sequence[Tensor]) -> None:
            exact = [torch.empty(place.shape) for place in grads]
            exact_backward(grad.float(), exact)
            for place, found, count in zip(grads, exact, counts, strict=True):
                found[count:] = 0
                place.copy_(found)

        return attended.to(self.dtype), backward

    def loss(
        self,
        outputs: Tensor,
        projection: Parameter,
        target: Sentences,
        smoothing: float,
        scale: float,
        bias: Parameter | None,
    ) -> tuple[Tensor, Tensor]:
        with autocast(self.device, self.dtype):
            return smoothed_loss_gradient(
                outputs,
                projection.cast,
                projection.grad,
                target.indices.labels.long(),
                target.ids.pad_id,
                smoothing,
                scale,
                *((bias.value, bias.grad) if bias else ()),
            )

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return product(a, b)

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        add_product(total, a, b)

    def project(self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        y = product(x, weight.T)
        if relu and y.dtype == torch.float32:  # torch has no fused kernel for bf16
            return torch._add_relu_(y, bias)
        return y.add_(bias).relu_() if relu else y.add_(bias)

    def add_bias_grad(self, grad: Tensor, total: Tensor | None, activated: Tensor | None) -> None:
        if activated is not None:
            _aten.threshold_backward.grad_input(grad, activated, 0, grad_input=grad)
        if total is not None:
            total += grad.sum(0, dtype=torch.float32)


def _layer_norm(
    x: Tensor, weight: Parameter, bias: Parameter, epsilon: float
) -> tuple[Tensor, Backward]:
    shape, learns = weight.value.shape, weight.grad is not None
    normed, mean, factor = torch.native_layer_norm(x, shape, weight.value, bias.value, epsilon)

    def backward(grad: Tensor) -> Tensor:
        x_grad, weight_grad, bias_grad = _aten.native_layer_norm_backward.default(
            grad, x, shape, mean, factor, weight.value, bias.value, (True, learns, learns)
        )
        if weight.grad is not None and bias.grad is not None:
            weight.grad.add_(weight_grad)
            bias.grad.add_(bias_grad)
        return cast(Tensor, x_grad)

    return normed, backward


def _rms_norm(x: Tensor, weight: Parameter, epsilon: float) -> tuple[Tensor, Backward]:
    factor = x.square().mean(1, keepdim=True).add_(epsilon).rsqrt_()

    def backward(grad: Tensor) -> Tensor:
        unit = x * factor
        if weight.grad is not None:
            weight.grad.add_((grad * unit).sum(0))
        grad = grad * weight.value
        return grad.addcmul_(unit, (grad * unit).mean(1, keepdim=True), value=-1).mul_(factor)

    return (x * factor).mul_(weight.value), backward


def _floats(kept: Tensor) -> Tensor:
    return torch.from_numpy(kept.numpy().astype(np.float32))  # several times as fast as torch's


def _dropped(x: Tensor, mask: StoredMask) -> Tensor:
    if not mask:
        return x
    factors = _floats(mask[0])
    return torch.addcmul(x.new_zeros(()), factors, x, value=mask[1], out=factors)  # in one pass


def _runs(queries: Sentences, keys: Sentences) -> list[tuple[int, list[int], list[int]]]:
    """Return each run's sentence count, and its lengths and first rows as [query, key]."""
    lengths = np.stack([queries.lengths, keys.lengths], 1)
    changes = np.flatnonzero((lengths[1:] != lengths[:-1]).any(1)) + 1
    bounds, first = [0, *changes.tolist(), len(lengths)], lengths.cumsum(0) - lengths
    return [(b - a, lengths[a].tolist(), first[a].tolist()) for a, b in pairwise(bounds)]


def _attend_run(query: Tensor, key: Tensor, value: Tensor, out: Tensor, causal: bool) -> WriteGrads:
    """Write one run's attention to `out`, and return a function that writes its gradients."""
    if suits_numpy(query) and key.shape[2] <= LONGEST_SHORT:
        return short_attention(
            query, key, value, _causal_bias(key.shape[2]) if causal else None, out
        )
    inputs = [x.requires_grad_() for x in (query, key, value)]
    with torch.enable_grad():
        result = scaled_dot_product_attention(query, key, value, is_causal=causal)
    out.copy_(result.detach())

    def backward(grad: Tensor, grads: Sequence[Tensor]) -> None:
        for place, found in zip(grads, torch.autograd.grad(result, inputs, grad), strict=True):
            place.copy_(found)

    return backward


@cache
def _causal_bias(length: int) -> Tensor:
    """Return a bias [keys, 1, 1, queries] that hides later positions from each query."""
    return torch.full((length, length), -math.inf).tril(-1)[:, None, None]
