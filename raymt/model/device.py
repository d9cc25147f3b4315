"""Choose the device to compute on, count the usable cores, and tune and measure memory use."""

import ctypes
import math
import os
import re
import resource
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from raymt.errors import RaymtError
from raymt.messages import warn_once

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # mallopt's options in glibc
_DEFAULT_MMAP_MAX = 65536
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPU_INFO = Path("/proc/cpuinfo")


def choose_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`, or say why it cannot be used.

    It also lowers torch's thread count to a container's CPU quota, which torch ignores, unless
    OMP_NUM_THREADS is set.
    """
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > _cpu_quota():
        torch.set_num_threads(cores())
    if (name := str(name)) == "auto":  # a torch.device will do too
        name = "cuda" if usable_gpus("auto") else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index.isdecimal() or name == "cuda"):
        raise RaymtError(f"Unknown device '{name}'. Use auto, cpu, cuda or one such as cuda:1.")
    if int(index or 0) >= usable_gpus("cuda"):
        raise RaymtError(f"torch sees no GPU '{name}' here. Use the device cpu, or auto.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def usable_gpus(device: str) -> int:
    """Count the GPUs that torch can compute on, for a device of `auto`, `cpu` or `cuda`.

    GPUs with a driver that torch cannot use are an error under `cuda`, and a warning under `auto`.
    """
    if device == "cpu":
        return 0
    if problem := driver_problem():
        if device != "auto":
            raise RaymtError(problem)
        warn_once(f"{problem} Using the CPU.")
        return 0
    return torch.cuda.device_count()


def driver_problem() -> str | None:
    """Say why torch cannot use the GPUs that it counts, and how to mend that; None if it can.

    `device_count` asks NVML, which any driver answers, and `is_available` asks the CUDA runtime.
    """
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available() or not torch.cuda.device_count():
            return None
        try:
            torch.cuda.init()
        except RuntimeError as error:
            reason = re.split(r"\. |\n", str(error))[0].rstrip(".")
        else:
            return None
    oldest = _OLDEST_DRIVERS.get(str(torch.version.cuda).partition(".")[0])
    return (
        f"torch {torch.__version__} cannot use this machine's NVIDIA driver: {reason}. Install a "
        f"driver for CUDA {torch.version.cuda}{f' ({oldest} or later)' if oldest else ''}, or a "
        "build of torch for the CUDA version that nvidia-smi shows."
    )


def cpu_supports_bf16() -> bool:
    """Return whether this CPU has bf16 matrix instructions. Without them, torch emulates bf16."""
    try:
        return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", _CPU_INFO.read_text()))
    except OSError:
        return False


def cores() -> int:
    """Count the cores that this process may use: its affinity, within its cgroup's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, _cpu_quota())))


def _cpu_quota() -> float:
    """Return the tightest quota, in cores, of this process's cgroup (v1 or v2) and its parents."""
    try:
        entries = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return math.inf
    quotas = [math.inf]
    for _, controllers, path in entries:
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = _CGROUPS / "cpu" if controllers else _CGROUPS
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # In a container the path may be the host's, with the container's own group at the root.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group, or a quota of "max"
                text = " ".join((root / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def keep_freed_memory(largest: int = 1 << 30) -> None:
    """Stop glibc from handing each freed tensor back to the kernel, only to fault it in again.

    Blocks of over `largest` bytes still go back. glibc 2.34 and older refuse a threshold above
    32 MiB, so there all blocks come from the heap.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        accepted = mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX if accepted else 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def peak_resident() -> int:
    """Return this process's peak memory in bytes. Linux's `getrusage` counts its parent's too."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def count_allocated_bytes(device: torch.device) -> int:
    """Return the bytes in use, as torch counts them on a GPU and glibc does on a CPU.

    On a CPU the result is 0 without glibc 2.33 or later.
    """
    if device.type == "cuda":
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        return int(stats["allocated_bytes"]["all"]["current"])
    mallinfo = _mallinfo()
    heap = mallinfo() if mallinfo else _HeapInfo()
    return int(heap.uordblks + heap.hblkhd)  # on the heap, and in mapped blocks


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


@cache
def _mallinfo() -> Any:
    """Return glibc's function `mallinfo2`, or None if this C library lacks it."""
    if function := getattr(ctypes.CDLL(None), "mallinfo2", None):
        function.restype = _HeapInfo
    return function
