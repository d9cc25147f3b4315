"""Compile DeepSpeed's kernels on first use, and load them from a cache after that."""

import importlib.metadata
import importlib.util
import io
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from raymt.environment import environment, user_cache
from raymt.files import value_hash, write_bytes


def build_folder(device: torch.device) -> Path:
    """Return the folder that caches the kernels for this kind of machine.

    A kernel is compiled for one processor and GPU, and different machines may share a home folder.
    """
    gpu = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    versions = torch.__version__, importlib.metadata.version("deepspeed")
    kind = value_hash(_cpu_flags(), gpu, sys.prefix, versions)[:16]
    return user_cache() / "raymt" / "kernels" / kind


def _cpu_flags() -> str:
    """Return the line of /proc/cpuinfo that lists the processor's instruction sets, if any."""
    with suppress(OSError):
        if line := re.search(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text()):
            return line[0]
    return ""


@contextmanager
def deepspeed_kernel(builder_name: str, device: torch.device) -> Iterator[None]:
    """Import DeepSpeed and load one of its kernels, with its printing silenced in the block.

    A cached library is imported with no lock, so that workers start side by side. DeepSpeed would
    run ninja for it in each worker, under a lock file that a killed process leaves for ever.
    """
    settings = {
        "DS_ACCELERATOR": device.type,
        # An environment that was never activated has its ninja off the path.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }
    with environment(settings), redirect_stdout(io.StringIO()):
        from deepspeed.ops import op_builder

        builder, folder = getattr(op_builder, builder_name)(), build_folder(device)
        if not _load(builder, folder):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                if not _load(builder, folder):  # another worker may have built it meanwhile
                    _build(builder, folder)
        yield


def _load(builder: Any, folder: Path) -> bool:
    """Put the cached library among DeepSpeed's loaded kernels. Return whether it is there."""
    library = next(folder.glob(f"{builder.name}*.so"), None)
    if library and builder.name not in builder._loaded_ops:
        spec = importlib.util.spec_from_file_location(library.stem, library)
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        builder._loaded_ops[builder.name] = module
    return builder.name in builder._loaded_ops


def _build(builder: Any, folder: Path) -> None:
    """Compile a kernel, and copy its library into the cache.

    It is built in a private folder, so that nodes that do not see each other's locks cannot clash.
    """
    with (
        tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch,
        environment({"TORCH_EXTENSIONS_DIR": scratch}),
    ):
        builder.load()
        for library in Path(scratch).glob("*/*.so"):  # none, if DeepSpeed came with it built
            write_bytes(folder / library.name, library.read_bytes())
