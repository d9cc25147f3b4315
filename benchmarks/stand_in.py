"""Stand-ins for a GPU: a driver under which Triton compiles and runs nothing, and CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from raymt.model.cuda_graphs import PoolFactory, Replay
from raymt.training import fast_path

# Compute capability, and the bytes of shared memory that a kernel may use.
CARDS = {
    "T4": (75, 64 << 10),
    "A100": (80, 163 << 10),
    "L4": (89, 99 << 10),
    "H100": (90, 227 << 10),
    "B200": (100, 227 << 10),
}


class StandInDriver:
    """A Triton driver whose launches are only counted.

    Triton still binds arguments, compiles to machine code and checks the shared memory.
    """

    def __init__(self, card: str) -> None:
        self.capability, shared = CARDS[card]
        self.compiled: Counter[str] = Counter()  # variants, by kernel
        self.launched: Counter[str] = Counter()
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": shared},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
        )
        triton.runtime.driver.set_active(self)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, _device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, _source: Any, metadata: Any) -> Any:
        name = metadata.name
        self.compiled[name] += 1

        def launch(*_: Any) -> None:
            self.launched[name] += 1

        return launch


class RerunPool:
    """A stand-in for a pool of CUDA graphs, whose replay calls the captured function again.

    Like a graph, that function has only the buffers and constants that it had when it was captured.
    """

    def __init__(self, _device: torch.device) -> None:
        pass

    def capture(self, function: Callable[[], object]) -> Replay:
        return function


class StubPool(RerunPool):
    """A stand-in for a pool of CUDA graphs, whose replay does nothing."""

    def capture(self, function: Callable[[], object]) -> Replay:
        return lambda: None


@contextmanager
def emulate_gpu(create_pool: PoolFactory | None, run_checks: bool = False) -> Iterator[None]:
    """Give the workers that are created in this block a GPU's kernels and update, on any device."""
    replacements = {"has_gpu_kernels": lambda _: True, "get_pool_factory": lambda _: create_pool}
    if not run_checks:
        replacements["_run_check"] = lambda *_: None
    with mock.patch.multiple(fast_path, _gpu_room=lambda *_: 1e12, **replacements):
        yield
