"""Keep translated files until they are downloaded, in memory or in a folder that servers share."""

import logging
import os
import re
import tempfile
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from raymt.errors import RaymtError, describe
from raymt.serving.failures import Refusal
from raymt.serving.settings import MEGABYTE

log = logging.getLogger(__name__)

KEPT_SECONDS = 1800
KEPT_BYTES = 100 * MEGABYTE  # beyond this, the oldest files go early
_ENTRY_BYTES = 10_000  # counted for each file beside its content, which bounds their number
_NAME = re.compile(r"[0-9a-f]{32}\.download")


class FileStore(Protocol):
    """Holds files by token until they expire. Implementations are thread-safe."""

    def put(self, token: str, content: bytes) -> None: ...

    def get(self, token: str) -> bytes | None: ...


class FilesInMemory:
    """The files of a single server, or of all replicas on Ray Serve."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, tuple[float, bytes]] = OrderedDict()  # oldest first
        self._size = 0
        self._lock = threading.Lock()

    def put(self, token: str, content: bytes) -> None:
        with self._lock:
            self._size += len(content) + _ENTRY_BYTES
            self._expire()
            self._files[token] = time.monotonic(), content

    def get(self, token: str) -> bytes | None:
        with self._lock:
            self._expire()
            return self._files[token][1] if token in self._files else None

    def _expire(self) -> None:
        while self._files:
            made, content = next(iter(self._files.values()))
            if made > time.monotonic() - KEPT_SECONDS and self._size <= KEPT_BYTES:
                break
            self._files.popitem(last=False)
            self._size -= len(content) + _ENTRY_BYTES


class FilesInFolder:
    """The files of all servers that share a folder. Nothing else in it is read or removed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._expire(0)
        except OSError as error:
            raise RaymtError(
                f"Cannot write to the download folder {folder}: {error.strerror}. Give a folder "
                "that every server can write to."
            ) from None

    def put(self, token: str, content: bytes) -> None:
        path = self._folder / f"{token}.download"
        try:
            self._expire(len(content))
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(content)
        except OSError as error:
            log.error("A translated file could not be stored. %s", describe(error))
            with suppress(OSError):
                path.unlink()
            raise Refusal(500, "The server could not store the file. Its log says why.") from None

    def get(self, token: str) -> bytes | None:
        if _NAME.fullmatch(name := f"{token}.download"):
            with suppress(FileNotFoundError):
                if (self._folder / name).stat().st_mtime > time.time() - KEPT_SECONDS:
                    return (self._folder / name).read_bytes()
        return None

    def _expire(self, size: int) -> None:
        """Remove the files that are too old, or that leave no room for `size` more bytes."""
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another server has just removed it
                if _NAME.fullmatch(path.name):
                    facts = path.stat()
                    files.append((facts.st_mtime, facts.st_size, path))
        for made, own, path in sorted(files, reverse=True):
            size += own + _ENTRY_BYTES
            if made <= time.time() - KEPT_SECONDS or size > KEPT_BYTES:
                path.unlink(missing_ok=True)
