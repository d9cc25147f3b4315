"""Measure a device's time and matrix rate, without making the host wait in a step."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raymt.model.kernels.cpu_matmul import fastest_matmul, product

_RATE_SIZES = {"cpu": (512, 1), "cuda": (8192, 3)}  # matrix size, and products per timing
_RATE_TURNS = 4  # timings, of which the fastest counts


class Stopwatch:
    """Adds up seconds by key. On a GPU it uses CUDA events, so it measures the device's time."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._spans: list[tuple[Hashable, Any, Any]] = []

    @contextmanager
    def timing(self, key: Hashable) -> Iterator[None]:
        """Add the time that the block takes to the total for `key`."""
        start = self._now()
        yield
        self._spans.append((key, start, self._now()))

    def read(self) -> defaultdict[Hashable, float]:
        """Return the totals, once the device has finished the last block."""
        totals: defaultdict[Hashable, float] = defaultdict(float)
        if self._on_gpu and self._spans:
            self._spans[-1][2].synchronize()
        for key, start, end in self._spans:
            totals[key] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return totals

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


@fastest_matmul()
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the device's FLOP/s in large matrix products, to compare training's rate with."""
    size, repeats = _RATE_SIZES[device.type]
    generator, stopwatch = torch.Generator(device).manual_seed(0), Stopwatch(device)
    matrix = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
    for turn in range(_RATE_TURNS):
        with stopwatch.timing(turn):
            for _ in range(repeats):
                product(matrix, matrix)
    return 2 * size**3 * repeats / min(stopwatch.read().values())
