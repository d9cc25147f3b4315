"""Dot-product attention: torch's kernel or, for sentences on one CPU thread, a leaner one."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from raymt.model.kernels.cpu_matmul import LOG2_E, by_numpy

LONGEST_SHORT = 128  # keys; beyond that torch's kernel is as fast, and keeps no weights in memory

Array = NDArray[np.float32]


class _WithoutCudnn:
    """Turn cuDNN's attention off while any thread is inside, and restore it after the last one.

    The setting belongs to the process, and a server searches in several threads at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


_WITHOUT_CUDNN = _WithoutCudnn()


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """Compute attention over padded sentences, with the faster kernel for this input.

    The inputs are [rows, heads, length, size]. `mask` is [rows, 1, 1, keys], and false at padding.
    """
    if not (by_numpy(query) and torch.is_grad_enabled() and key.shape[2] <= LONGEST_SHORT):
        return torch_attention(query, key, value, mask, causal)
    keys, queries = key.shape[2], query.shape[2]
    if mask is not None:
        bias = torch.where(mask, 0.0, -math.inf).permute(3, 0, 1, 2)
    else:
        bias = torch.full((keys, queries), -math.inf if causal else 0.0).tril(-1)[:, None, None]
    result: Tensor = _ShortAttention.apply(query, key, value, bias)
    return result


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """Compute attention with torch's kernels, except cuDNN's, which plans anew for each shape."""
    with _WITHOUT_CUDNN:
        return scaled_dot_product_attention(query, key, value, mask, is_causal=causal)


def short_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, out: Tensor
) -> Callable[[Tensor, Sequence[Tensor]], None]:
    """Write attention to `out`, and return a function that writes the inputs' three gradients.

    Weights lie as [keys, rows, heads, queries], as `bias` does, so the softmax runs over long
    contiguous lines. torch's kernel takes one short line at a time, and spends half of its time on
    their ends.
    """
    rows, heads, queries, size = query.shape
    q, k, v = map(_array, (query, key, value))
    weights = torch.empty(key.shape[2], rows, heads, queries)
    np.matmul(k, _array(query.mT), out=_by_row(weights))
    if bias is None:
        weights *= LOG2_E * size**-0.5
    else:
        torch.add(bias, weights, alpha=LOG2_E * size**-0.5, out=weights)
    weights.sub_(weights.amax(0)).exp2_()
    weights /= weights.sum(0)
    np.matmul(_by_row(weights).swapaxes(2, 3), v, out=_array(out))

    def backward(grad: Tensor, grads: Sequence[Tensor]) -> None:
        scores = torch.empty_like(weights)
        np.matmul(v, _array(grad.mT), out=_by_row(scores))
        scores *= weights
        scores.addcmul_(weights, scores.sum(0), value=-1).mul_(size**-0.5)
        np.matmul(_by_row(scores).swapaxes(2, 3), k, out=_array(grads[0]))
        np.matmul(_by_row(scores), q, out=_array(grads[1]))
        np.matmul(_by_row(weights), _array(grad), out=_array(grads[2]))

    return backward


class _ShortAttention(torch.autograd.Function):
    """`short_attention` under autograd, for the plain path."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        context.shapes, out = [x.shape for x in (query, key, value)], _heads_inside(query.shape)
        context.write_grads = short_attention(query, key, value, bias, out)
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        context.write_grads(grad, grads := list(map(_heads_inside, context.shapes)))
        del context.write_grads  # and the activations that it holds
        return *grads, None


def _array(x: Tensor) -> Array:
    return x.detach().numpy()


def _by_row(weights: Tensor) -> Array:
    """View weights [keys, rows, heads, queries] as [rows, heads, keys, queries]."""
    return _array(weights).transpose(1, 2, 0, 3)


def _heads_inside(shape: Sequence[int]) -> Tensor:
    """Allocate [rows, heads, length, size] with the heads side by side, as linear layers want."""
    return torch.empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
