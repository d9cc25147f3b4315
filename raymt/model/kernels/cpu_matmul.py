"""Multiply matrices with torch's library or numpy's, whichever is faster on this processor.

torch's MKL holds back on AMD processors, where numpy's OpenBLAS is about a quarter faster. The
choice follows from the processor and not from a timing, so that every run rounds alike. It is made
for one thread only, since the two libraries' thread pools would fight over the cores.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raymt.environment import restored_environment

LOG2_E = math.log2(math.e)  # exp2 is twice as fast as exp, which MKL computes too

_CACHED = 1 << 17  # values that can be transposed within a core's cache
_NUMPY_ALONE = ContextVar("numpy_alone", default=False)  # it and torch both have one thread


@cache
def _openblas() -> Any:
    """Return numpy's OpenBLAS thread pools, or None without OpenBLAS or threadpoolctl."""
    with suppress(OSError, ImportError):
        with restored_environment():  # the import sets a variable
            from threadpoolctl import ThreadpoolController

        pools = ThreadpoolController().select(internal_api="openblas")
        return pools if len(pools) else None
    return None


@cache
def _mkl_holds_back() -> bool:
    with suppress(OSError):
        on_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return on_amd and bool(torch.backends.mkl.is_available())
    return False


@contextmanager
def fastest_matmul() -> Iterator[None]:
    """Let numpy do matrix multiplications in this context, if torch has only one thread."""
    if _NUMPY_ALONE.get() or torch.get_num_threads() > 1 or not _openblas():
        yield
        return
    token = _NUMPY_ALONE.set(True)
    try:
        # Overflow is found by the step, and numpy would print a warning for it.
        with _openblas().limit(limits=1), np.errstate(all="ignore"):
            yield
    finally:
        _NUMPY_ALONE.reset(token)


def suits_numpy(x: Tensor) -> bool:
    """Return whether numpy may compute with x. Batches of tiny matrices suit it on any CPU."""
    return (
        _NUMPY_ALONE.get()
        and x.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and x.dtype == torch.float32
    )


def by_numpy(x: Tensor) -> bool:
    """Return whether large matrix multiplications with x go to numpy."""
    return _mkl_holds_back() and suits_numpy(x)


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b for matrices, with no gradient."""
    if not by_numpy(a):
        return a @ b
    result = torch.empty(len(a), b.shape[1])
    np.matmul(a.detach().numpy(), b.detach().numpy(), out=result.numpy())
    return result


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b for batches of matrices. numpy does half the work if b is a's transpose."""
    if not suits_numpy(a):
        return torch.bmm(a, b)
    return torch.from_numpy(np.matmul(a.numpy(), b.numpy()))


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to `total` in place, with no gradient."""
    if by_numpy(a) or torch.is_autocast_enabled(a.device.type) or a.dtype != total.dtype:
        total += product(a, b)
    elif total.is_cpu and len(total) > total.shape[1] and total.numel() <= _CACHED:
        total += (b.T @ a.T).T  # MKL is a fifth faster for a wide result than for a tall one
    else:
        total.addmm_(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear layer as `functional.linear` does, through numpy where that is faster."""
    if not by_numpy(x):
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        result: Tensor = _Linear.apply(rows, weight, bias)
    else:
        result = product(rows, weight.T).add_(bias)
    return result if x.dim() == 2 else result.view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return product(x, weight.T).add_(bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        grad = grad.contiguous()
        return (
            product(grad, weight) if wanted[0] else None,
            product(grad.T, x) if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        )
