"""Dropout that follows a seed, so that a micro-batch sees the same masks on any worker."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Dropout:
    """The masks of one micro-batch in one half. torch's global generators are left alone."""

    def __init__(self, rate: float = 0.0, seed: int = 0) -> None:
        self.rate, self._seed = rate, seed
        self._generator: torch.Generator | None = None  # for a GPU

    @cached_property
    def _bits(self) -> np.random.SFC64:
        return np.random.SFC64(self._seed)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.rate:
            return x
        if x.is_cpu:
            return x * _scaled(self.kept(x.shape), 1 / (1 - self.rate))
        self._generator = self._generator or torch.Generator(x.device).manual_seed(self._seed)
        kept = torch.empty_like(x, dtype=torch.bool)
        return x * kept.bernoulli_(1 - self.rate, generator=self._generator) / (1 - self.rate)

    def onto(self, residual: Tensor, x: Tensor) -> Tensor:
        """Return residual + dropout(x), fused on a CPU."""
        if not self.rate or not x.is_cpu or x.dtype != residual.dtype:
            return residual + self(x)
        result: Tensor = _MaskedSum.apply(residual, x, self.kept(x.shape), 1 / (1 - self.rate))
        return result

    def kept(self, shape: Sequence[int]) -> NDArray[np.bool_]:
        """Draw the next mask on a CPU, true where a value is kept.

        It takes 16 random bits for each value, where torch would draw a double.
        """
        size = math.prod(shape)
        bits = self._bits.random_raw(-(-size // 4)).view(np.uint16)[:size]
        return np.asarray(bits >= round(self.rate * 65535)).reshape(shape)


def _scaled(kept: NDArray[np.bool_], scale: float) -> Tensor:
    return torch.from_numpy(kept.view(np.uint8).astype(np.float32)).mul_(scale)


class _MaskedSum(torch.autograd.Function):
    """residual + dropout(x), saving one byte of mask for each value where autograd saves four."""

    @staticmethod
    def forward(context: Any, residual: Tensor, x: Tensor, kept: Any, scale: float) -> Tensor:
        context.kept, context.scale = kept, scale
        mask = torch.from_numpy(kept.view(np.uint8).astype(np.float32))
        return torch.addcmul(residual, x, mask, value=scale)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, _scaled(context.kept, context.scale).mul_(grad), None, None


NO_DROPOUT = Dropout()
