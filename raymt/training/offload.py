"""Offloading: idle modules wait in host memory or on disk, so a device holds only one step's."""

import mmap
import os
import tempfile
import weakref
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from raymt.errors import RaymtError, full_disk, is_disk_full
from raymt.model.parameters import Layout
from raymt.training.module import WEIGHTS, Module
from raymt.training.optimisers import BaseOptimiser

Key = tuple[int, str]  # a module's id, and the name of one of its vectors


class OffloadStore(Protocol):
    """Holds the weights and optimiser state of modules, as fp32 vectors of fixed lengths."""

    def put(self, key: Key, vector: Tensor) -> None:
        """Store a copy of a vector, which may be on any device."""

    def get(self, key: Key) -> Tensor:
        """Return a vector in host memory. A change to it is only sure to last after a `put`."""

    def prefetch(self, key: Key) -> Tensor | None:
        """Start to read a vector that will soon be needed. Return it if it is in memory already."""


class HostStore:
    """The store for `cluster.offload=host`. For a GPU its memory is pinned, for fast copies."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        self._vectors: dict[Key, Tensor] = {}

    def put(self, key: Key, vector: Tensor) -> None:
        if key not in self._vectors:
            pin = self._pinned and len(vector) > 0
            self._vectors[key] = self._new_pinned(len(vector)) if pin else torch.empty(len(vector))
        if self._vectors[key] is not vector:
            self._vectors[key].copy_(vector)

    def get(self, key: Key) -> Tensor:
        return self._vectors[key]

    def prefetch(self, key: Key) -> Tensor | None:
        return self._vectors.get(key)

    def _new_pinned(self, length: int) -> Tensor:
        """Allocate a pinned vector on pages of its own, which stay pinned while the store lasts.

        torch's pinned allocator would round each vector's size up to a power of two.
        """
        pages = mmap.mmap(-1, 4 * length, flags=mmap.MAP_PRIVATE)
        vector, cuda = torch.frombuffer(pages, dtype=torch.float32), torch.cuda.cudart()
        if code := int(cuda.cudaHostRegister(vector.data_ptr(), vector.nbytes, 0)):
            raise RaymtError(
                f"Cannot pin host memory for the offloaded modules (CUDA error {code}). Set "
                "cluster.offload=disk, or spread the modules over more machines."
            )
        weakref.finalize(self, lambda: cuda.cudaHostUnregister(vector.data_ptr())).atexit = False
        return vector


class DiskStore:
    """The store for `cluster.offload=disk`: one temporary file.

    The file has no name, so it disappears however the process ends. It is not memory-mapped,
    because a full disk would then raise a signal in place of an error.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed with the store)
        self._extents: dict[Key, tuple[int, int]] = {}  # offset and length, in bytes
        self._end = 0

    def put(self, key: Key, vector: Tensor) -> None:
        if key not in self._extents:
            self._extents[key] = self._end, vector.nbytes
            self._end += vector.nbytes
        try:
            self._file.seek(self._extents[key][0])
            self._file.write(vector.cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            error.filename = self._folder
            cause = full_disk(error) if is_disk_full(error) else error.strerror
            raise RaymtError(
                f"Cannot offload modules to {self._folder}: {cause}. Free some space, or "
                "set cluster.scratch to a larger disk. The same command resumes."
            ) from None

    def get(self, key: Key) -> Tensor:
        offset, length = self._extents[key]
        vector = torch.empty(length // 4)
        self._file.seek(offset)
        self._file.readinto(vector.numpy().data)
        return vector

    def prefetch(self, key: Key) -> None:
        """Ask the kernel to read a vector into its page cache, while the step computes."""
        offset, length = self._extents.get(key, (0, 0))
        if length and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)


class OffloadedModule(Module):
    """A module that lives in an offload store, which always has its current values.

    The device gets a temporary copy of the weights when they are used, until `release`.
    """

    def __init__(
        self,
        layout: Layout,
        flat: Tensor,
        optimiser: BaseOptimiser,
        device: torch.device,
        store: OffloadStore,
    ) -> None:
        self._store = store
        self._on_device: Tensor | None = None
        self._copy_done: torch.cuda.Event | None = None  # set while a prefetch is under way
        super().__init__(layout, flat, optimiser, device)

    @property
    def is_resident(self) -> bool:
        return self._on_device is not None

    def prefetch(self, trainable: bool) -> None:
        for name in self._state_sizes if trainable else ():
            self._store.prefetch((id(self), name))
        if self._on_device is None:
            weights = self._store.prefetch((id(self), WEIGHTS))
            if weights is not None and self.device.type == "cuda":
                with torch.cuda.stream(_copying_stream(self.device)):
                    self._on_device = weights.to(self.device, non_blocking=True)
                    self._copy_done = _copying_stream(self.device).record_event()

    def release(self) -> None:
        if self._copy_done is not None:
            self._copy_done.synchronize()  # the stored vector may be about to change
        self._on_device = self._copy_done = None

    def _get(self, name: str, device: torch.device) -> Tensor:
        if name != WEIGHTS or device != self.device:
            return self._store.get((id(self), name)).to(device)
        if self._on_device is None:
            self._on_device = self._store.get((id(self), name)).to(device)
        elif self._copy_done is not None:
            torch.cuda.current_stream(device).wait_event(self._copy_done)
            self._on_device.record_stream(torch.cuda.current_stream(device))
            self._copy_done = None
        return self._on_device

    def _put(self, name: str, vector: Tensor) -> None:
        if name == WEIGHTS and vector is not self._on_device:
            self.release()
        self._store.put((id(self), name), vector)


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the CUDA stream on which prefetches overlap with the step's computation."""
    return torch.cuda.Stream(device)
