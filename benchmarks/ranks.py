"""Run a function in fresh processes that form one group of workers, without Ray."""

import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from raymt.model.device import keep_freed_memory, peak_resident
from raymt.planning.plan import TrainPlan
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.training.collectives import World

_CPU = torch.device("cpu")


def plan_of(tree: dict[str, Any]) -> TrainPlan:
    """Prepare a config's data, create its run folder, and return its training plan."""
    plan = prepare(read_run_config("train", tree, ())).plan
    plan.folder.mkdir(parents=True, exist_ok=True)
    return plan


def resident() -> int:
    """Return this process's resident memory, in bytes."""
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(device: torch.device, resident_before: int) -> int:
    """Return CUDA's peak of reserved bytes or, on a CPU, the peak rise in resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return peak_resident() - resident_before


def on_ranks(
    workers: int, device: str, function: Callable[..., Any], *arguments: Any, one_gpu: bool = False
) -> list[Any]:
    """Return each rank's result of function(world, *arguments). Each has one thread or one GPU.

    With `one_gpu` all ranks share the first GPU, and use gloo, since NCCL refuses that.
    """
    context = multiprocessing.get_context("spawn")
    backend = "nccl" if device == "cuda" and not one_gpu else "gloo"
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool,
    ):
        group = workers, device, backend, f"file://{folder}/store"
        calls = [pool.submit(join, rank, *group, function, arguments) for rank in range(workers)]
        return [call.result() for call in calls]


def join(
    rank: int,
    workers: int,
    kind: str,
    backend: str,
    store: str,
    function: Callable[..., Any],
    arguments: Any,
) -> Any:
    """Join the group as one rank, and return the result of function(world, *arguments)."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    torch.set_num_threads(1)
    keep_freed_memory()
    device = torch.device(kind, rank if backend == "nccl" else 0) if kind == "cuda" else _CPU
    if kind == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, store, rank=rank, world_size=workers)
    try:
        return function(World(device, together=True), *arguments)
    finally:
        distributed.destroy_process_group()
