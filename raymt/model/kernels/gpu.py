"""The packed path's kernels for a GPU: cuBLAS multiplies matrices, and Triton does the rest."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raymt.environment import environment
from raymt.model.backbones.positions import assign_buckets
from raymt.model.dropout import Dropout
from raymt.model.kernels import triton_attention, triton_layers
from raymt.model.kernels.interface import (
    Attention,
    AttentionBackward,
    Kernels,
    NormBackward,
    split_projections,
)
from raymt.model.paths.sentences import PackedRows, Sentences, to_device
from raymt.model.paths.weights import Parameter

LOGITS_AT_ONCE = 1 << 27

_TILE = 2048  # values that a program holds at once
_ROWS_SUMMED = 64  # rows that one program sums before it adds to a gradient buffer
_BIAS_COLUMNS = 128
_LOSS_BLOCK = 4096
_ROTARY_ROWS, _ROTARY_HEADS = 16, 4  # in one program
_RELU_BACKWARD = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 3}
_ATTENTION = {"BLOCK": 64, "STEP": 32}
# For fp32 and for wide heads, where larger blocks would overflow the registers or shared memory.
_SMALL_ATTENTION = {"BLOCK": 16, "STEP": 16}


class HashedMask(NamedTuple):
    """Dropout that is never stored: the kernels hash a row's key with a counter."""

    keys: Tensor
    counter: int  # of the row's first value
    threshold: int  # values whose hash is below it are dropped
    scale: float


class GpuKernels(Kernels[HashedMask, PackedRows]):
    """Launches the Triton kernels.

    A launch's arguments depend on the row count and not on the text, so a CUDA graph can replay it.
    """

    bucketed = True

    def masks(
        self, dropouts: Sequence[Dropout], sentences: PackedRows, width: int
    ) -> Iterator[HashedMask]:
        keys, rate = sentences.indices.dropout_keys, dropouts[0].rate
        threshold = round(rate * triton_layers.HASH_RANGE)
        return (HashedMask(keys, use * width, threshold, 1 / (1 - rate)) for use in count())

    def embed(
        self,
        embedding: Parameter,
        sinusoids: Tensor,
        sentences: PackedRows,
        mask: HashedMask,
        scale: float,
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        width, tokens = embedding.value.shape[1], sentences.indices.inputs
        tile = _tile(width)
        grid = (len(tokens) // tile[0],)
        x = embedding.value.new_empty(len(tokens), width)
        triton_layers.embed[grid](
            x, embedding.value, tokens, sinusoids, sentences.indices.positions, scale, *mask, *tile
        )

        def backward(grad: Tensor) -> None:
            if embedding.grad is not None:
                triton_layers.embed_backward[grid](
                    grad, embedding.grad, tokens, scale, *mask, *tile
                )

        return x, backward

    def add_norm(
        self,
        residual: Tensor,
        branch: tuple[Tensor, Parameter, HashedMask] | None,
        weight: Parameter,
        bias: Parameter | None,
        epsilon: float,
    ) -> tuple[Tensor, Tensor, NormBackward]:
        rows, width = residual.shape
        tile, normed = _tile(width), torch.empty_like(residual, dtype=self.dtype)
        x, x_bias, mask = branch or (None, None, (None,) * len(HashedMask._fields))
        total = torch.empty_like(residual) if branch else residual
        triton_layers.add_norm[rows // tile[0],](
            *(residual, x, x_bias and x_bias.value, total, normed, weight.value),
            *(bias and bias.value, epsilon, *mask, *tile, bias is not None),
        )

        def backward(grad: Tensor, total_grad: Tensor | None) -> tuple[Tensor, Tensor]:
            # The kernel is bound by memory traffic, so the residual's gradient is not in fp32.
            residual_grad, x_grad = torch.empty_like(grad), torch.empty_like(grad)
            buffers = _buffer(weight), bias and _buffer(bias), x_bias and _buffer(x_bias)
            triton_layers.add_norm_backward[rows // _ROWS_SUMMED,](
                *(grad, total_grad, total, weight.value, residual_grad, x_grad, *buffers),
                *(epsilon, *mask, *tile, _ROWS_SUMMED, bias is not None),
                maxnreg=128,  # so that four programs fit on a multiprocessor
            )
            return residual_grad, x_grad

        return total, normed, backward

    def attend(
        self,
        attention: Attention[PackedRows],
        projections: Sequence[Tensor],
        biases: Sequence[Parameter],
    ) -> tuple[Tensor, AttentionBackward]:
        settings, queries, keys, causal, angles, table = attention
        if angles:
            self.rotate(projections[0], attention, backward=False)
        query, key, value = split_projections(projections)
        heads, size = settings.heads, settings.head_size
        padded, distance = max(16, _power_of_two(size)), settings.position_distance
        constants = (
            size**-0.5,
            query.stride(0),
            key.stride(0),
            heads,
            size,
            padded,
            causal,
            distance,
        )
        buckets = _get_buckets(len(table.value), distance, causal, self.device) if table else None
        position_bias = table.value[buckets] if table else None
        attended = query.new_empty(query.shape)
        log_sums = query.new_empty((queries.rows, heads), dtype=torch.float32)
        saved = query, key, value, attended, log_sums, position_bias
        options = _SMALL_ATTENTION if query.dtype == torch.float32 or padded > 64 else _ATTENTION
        triton_attention.forward[heads, queries.rows // options["BLOCK"]](
            *saved, queries.indices.sentence_ids, keys.indices.offsets, *constants, **options
        )

        def backward(grad: Tensor) -> Sequence[Tensor]:
            grads = [torch.empty_like(projection) for projection in projections]
            bias_grads = split_projections([_buffer(bias) for bias in biases])
            table_grad, copies = table.grad if table else None, None
            if table_grad is not None:
                shape = triton_attention.BIAS_GRAD_COPIES.value, 2 * distance + 1, heads
                copies = table_grad.new_zeros(shape)
            triton_attention.backward[2 * heads, max(queries.rows, keys.rows) // options["BLOCK"]](
                *(*saved, grad, *split_projections(grads), *bias_grads, copies),
                *(angles or (None, None)),
                *(queries.indices.sentence_ids, keys.indices.sentence_ids),
                *(queries.indices.offsets, keys.indices.offsets, queries.rows, keys.rows),
                *constants,
                **options,
            )
            if table_grad is not None and copies is not None and buckets is not None:
                table_grad.index_add_(0, buckets, copies.sum(0))
            return grads

        return attended, backward

    def loss(
        self,
        outputs: Tensor,
        projection: Parameter,
        target: PackedRows,
        smoothing: float,
        scale: float,
        bias: Parameter | None,
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(target, Sentences)
        scalars = to_device(get_loss_scalars(scale, len(projection.cast), target), self.device)
        return self.compute_loss(outputs, projection, target, smoothing, scalars, bias)

    def compute_loss(
        self,
        outputs: Tensor,
        projection: Parameter,
        target: PackedRows,
        smoothing: float,
        scalars: Tensor,
        bias: Parameter | None,
    ) -> tuple[Tensor, Tensor]:
        """Compute what `loss` does, with the result of `get_loss_scalars` on the device.

        `projection` and `bias` may have more rows than the vocabulary has pieces.
        """
        labels, pieces, matrix = target.indices.labels, len(projection.cast), projection.cast
        if extra := -pieces % 16:  # cuBLAS and the kernel are fast only on aligned rows of logits
            matrix = torch.nn.functional.pad(matrix, (0, 0, 0, extra))
        rows = max(1, LOGITS_AT_ONCE // pieces // 128) * 128
        losses = outputs.new_empty(len(labels), dtype=torch.float32)
        grad = torch.empty_like(outputs)
        chunks = (tensor.split(rows) for tensor in (outputs, labels, losses, grad))
        for x, x_labels, x_losses, x_grad in zip(*chunks, strict=True):
            logits = torch.mm(x, matrix.T)  # the kernel overwrites them with their gradient
            if bias:
                logits[:, :pieces] += bias.value
            triton_layers.cross_entropy[len(x),](
                logits,
                x_labels,
                x_losses,
                scalars,
                len(matrix),
                smoothing,
                _LOSS_BLOCK,
                num_warps=8,
            )
            torch.mm(logits, matrix, out=x_grad)
            if projection.grad is not None:
                self.add_product(projection.grad, logits.T[:pieces], x)
            if bias and bias.grad is not None:
                bias.grad.add_(logits[:, :pieces].sum(0, dtype=torch.float32))
            del logits
        return losses.sum(), grad

    def rotate(self, projection: Tensor, attention: Attention[PackedRows], backward: bool) -> None:
        """Rotate in one launch of DeepSpeed's kernel, where torch's operations take five.

        DeepSpeed's own wrapper would launch once for the queries and once for the keys, and copy.
        """
        if (kernel := _deepspeed_rotary(self.device.type)) is None:
            return super().rotate(projection, attention, backward)
        assert attention.angles
        (sin, cos), rows = attention.angles, len(projection)
        heads, size = 2 * attention.settings.heads, attention.settings.head_size
        strides = 0, size, projection.stride(0)  # of a batch of one sequence, its heads and rows
        kernel[rows // _ROTARY_ROWS, 1, -(-heads // _ROTARY_HEADS)](
            *(projection, cos, sin, projection, heads, rows, *strides, *strides, 0, size),
            *(size // 2, max(16, _power_of_two(size // 2)), _ROTARY_ROWS, _ROTARY_HEADS, backward),
        )

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b)

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if a.dtype == total.dtype:
            total.addmm_(a, b)
        else:
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)

    def project(self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        """Apply a linear layer. cuBLAS adds the bias and the ReLU as it writes the result."""
        return (torch._addmm_activation if relu else torch.addmm)(bias, x, weight.T)

    def add_bias_grad(self, grad: Tensor, total: Tensor | None, activated: Tensor | None) -> None:
        rows, width = grad.shape
        total = _scratch(width, self.device) if total is None else total
        triton_layers.bias_backward[rows // _ROWS_SUMMED, -(-width // _BIAS_COLUMNS)](
            grad, activated, total, _ROWS_SUMMED, _BIAS_COLUMNS, width
        )

    def backpropagate_relu(
        self, grad: Tensor, weight: Tensor, activated: Tensor, bias: Parameter
    ) -> Tensor:
        """Fuse the ReLU and the bias's sum with the product, unless fp32 rules out tensor cores."""
        if grad.dtype == torch.float32:
            return super().backpropagate_relu(grad, weight, activated, bias)
        result, options = torch.empty_like(activated), _RELU_BACKWARD
        grid = -(-result.shape[1] // options["COLUMNS"]), len(result) // options["ROWS"]
        triton_layers.relu_backward[grid](
            grad, weight, activated, result, _buffer(bias), *weight.shape, **options
        )
        return result


def get_loss_scalars(scale: float, pieces: int, target: Sentences) -> NDArray[np.float32]:
    """Return the arguments that the loss's kernel reads from memory. fp32 holds any id exactly."""
    return np.array([scale, pieces, target.ids.pad_id], np.float32)


@cache
def _get_buckets(count: int, distance: int, causal: bool, device: torch.device) -> Tensor:
    """Return the bucket of each relative position from -`distance` to `distance`."""
    return assign_buckets(torch.arange(-distance, distance + 1), count, distance, causal).to(device)


@cache
def _deepspeed_rotary(accelerator: str) -> Any:
    """Return DeepSpeed's Triton kernel for rotary positions, or None if it cannot be imported."""
    with (
        suppress(Exception),  # its import raises errors of its own, as for a missing CUDA toolkit
        environment({"DS_ACCELERATOR": accelerator}),
        redirect_stdout(io.StringIO()),
    ):
        from deepspeed.ops.triton_ops.fused_rotary_pos_emb import _rotary_kernel

        return _rotary_kernel
    return None


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def _tile(width: int) -> tuple[int, int, int]:
    """Return the rows and columns of a program's tile, and the width."""
    columns = _power_of_two(width)
    return min(_ROWS_SUMMED, max(1, _TILE // columns)), columns, width


def _buffer(vector: Parameter) -> Tensor:
    """Return the buffer that a kernel adds a vector's gradient to."""
    return _scratch(len(vector.value), vector.value.device) if vector.grad is None else vector.grad


@cache
def _scratch(width: int, device: torch.device) -> Tensor:
    """Return a buffer for frozen vectors' gradients, so that they need no kernels of their own."""
    return torch.zeros(width, device=device)
