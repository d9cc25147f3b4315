"""Capture functions as CUDA graphs, which launch all of a function's kernels in one call."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol

import torch

Replay = Callable[[], None]


class GraphPool(Protocol):
    """Graphs that keep their temporary tensors in the same memory."""

    def capture(self, function: Callable[[], object]) -> Replay:
        """Record the device work of `function` without running it.

        A replay uses the same addresses and scalar arguments. `function` must have run before, so
        that its kernels are compiled and its cached tensors exist, and it must not wait for the
        device.
        """


PoolFactory = Callable[[torch.device], GraphPool]


class CudaGraphPool:
    """A `GraphPool` on a GPU. Its memory is freed with its last graph."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], object]) -> Replay:
        # `torch.cuda.graph` would synchronise and empty the cache for each graph.
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream), _isolate_capture():
            # NCCL's watchdog thread makes CUDA calls meanwhile.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                function()
                graph.capture_end()
            except BaseException:
                self._abort_capture(graph)
                raise
        torch.cuda.current_stream(self._device).wait_stream(stream)
        return graph.replay

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """End a failed capture, after which every CUDA call of this thread would fail."""
        try:
            graph.capture_end()
        except RuntimeError:  # the stream has left capture mode, but the allocator has not
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._handle)


def describe_capture_error(error: Exception) -> str:
    """Return the reason, for a warning, why graphs are not used."""
    first_line = str(error).strip().partition("\n")[0]
    return f"a capture failed ({first_line[:160]})"


@contextmanager
def _isolate_capture() -> Iterator[None]:
    """Keep a capture on this thread, and independent of the lifetime of any other graph."""
    was_collecting = gc.isenabled()
    gc.disable()  # destroying an unreachable graph would invalidate the capture
    # The graph then allocates cuBLAS's workspace in its pool. torch may free a shared one.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream of all captures. The allocator reuses a block only on its own stream."""
    return torch.cuda.Stream(device)
