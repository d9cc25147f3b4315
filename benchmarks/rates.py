"""Measure a CPU's matrix-multiplication rate, and count the operations that training needs."""

import time
from collections.abc import Callable

import torch

from raymt.model.architectures import Architecture
from raymt.model.backbones.base import SIDES


def operations(architecture: Architecture, target: str, sources_a_target: float) -> float:
    """Count the linear layers' floating-point operations for a target token, forward and back."""
    backbone, pieces = architecture.backbone, architecture.sizes[target]
    return 3 * sum(backbone.operations(side, sources_a_target, 1, pieces) for side in SIDES)


def cpu_matmul_rate() -> float:
    """Return one thread's operations a second, with the better of torch's library and numpy's."""
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    a = torch.randn(1536, 1536)
    with threadpool_limits(1):
        return max(_rate(lambda: a @ a, len(a)), _rate(lambda: a.numpy() @ a.numpy(), len(a)))


def _rate(multiply: Callable[[], object], size: int) -> float:
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
