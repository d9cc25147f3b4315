"""Read a file, or a member of a zip archive, as a stream of decompressed bytes."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

from raymt.errors import RaymtError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_WHOLE = 100_000_000  # bytes, of a file that cannot be read as a stream

_BLOCK = 1 << 16  # bytes that are read at a time
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_ZIP_DAMAGE = (*_DAMAGE, NotImplementedError, RuntimeError, ValueError, OverflowError)


@dataclass(frozen=True)
class Source:
    """A file on disk, or one member of the zip archive at `path`."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        """Return the file's own name, without a compression suffix such as .gz."""
        name = PurePosixPath(self.member or self.path.name)
        return name.stem if name.suffix.lower() in COMPRESSED else name.name

    @property
    def suffix(self) -> str:
        return self.name.rpartition(".")[2].lower()

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Open the file or member for its stored bytes, which may still be compressed."""
        with ExitStack() as stack:
            file = stack.enter_context(open_binary(self.path))
            if self.member is not None:
                try:
                    member = stack.enter_context(zipfile.ZipFile(file).open(self.member))
                except _ZIP_DAMAGE as error:
                    raise damaged(str(self), error) from None
                file = io.BufferedReader(cast(io.RawIOBase, member))
            yield file

    def blocks(self) -> Iterator[bytes]:
        """Yield the decompressed content, a block at a time."""
        with self.open() as file:
            yield from unpacked(file, str(self))

    def content(self, archive: bool = False) -> bytes:
        """Return the whole decompressed content. It may be a zip file only if `archive` is set."""
        with self.open() as file:
            if archive and file.peek(2).startswith(b"PK"):
                try:
                    return joined(iter(lambda: file.read(_BLOCK), b""), str(self))
                except _DAMAGE as error:
                    raise damaged(str(self), error) from None
            return joined(unpacked(file, str(self)), str(self))

    def members(self) -> list["Source"] | None:
        """Return the files in this zip archive, except hidden ones, or None if it is no archive."""
        if self.member is not None:
            return None
        with self.open() as file:
            if not file.peek(4).startswith((b"PK\x03\x04", b"PK\x05\x06")) and self.suffix != "zip":
                return None
            try:
                names = zipfile.ZipFile(file).namelist()
            except _ZIP_DAMAGE as error:
                raise damaged(str(self), error) from None
        hidden = re.compile(r"(^|/)(\.|__MACOSX/)|/$|^$")
        return [Source(self.path, name) for name in sorted(set(names)) if not hidden.search(name)]


def open_binary(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise RaymtError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def joined(blocks: Iterable[bytes], name: str, limit: int = MAX_WHOLE) -> bytes:
    """Join a file's blocks, and stop with an error as soon as they pass `limit` bytes."""
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) > limit:
            raise RaymtError(f"{name} has over {limit:,} bytes. Split it into smaller files.")
    return bytes(content)


def damaged(name: str, error: object) -> RaymtError:
    """Build the error for a file that is corrupt or truncated."""
    return RaymtError(f"{name} is damaged or cut short ({error}). Copy or download it again.")


def unpacked(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    """Yield a file's bytes, decompressed if they start as gzip, bzip2, xz or zstd does.

    The first bytes decide, and not the name, so that pipes and misnamed files work too.
    """
    try:
        stream = _unpacker(file, name)
        while block := stream.read1(_BLOCK):
            yield block
    except Exception as error:
        if not isinstance(error, _DAMAGE) and type(error).__name__ != "ZstdError":
            raise
        raise damaged(name, error) from None


def _unpacker(file: io.BufferedReader, name: str) -> io.BufferedIOBase:
    head = file.peek(10)[:10]
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return bz2.BZ2File(file)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        from compression import zstd  # imported here, since benchmarks.gpu runs on Python 3.12

        return zstd.ZstdFile(file)
    if head.startswith(b"PK\x03\x04"):
        raise RaymtError(f"{name} is a zip archive. Unpack it, and give the text files inside.")
    if len(head) < 10 and name.endswith(COMPRESSED):
        raise RaymtError(f"{name} is cut short. Copy or download it again.")
    return file
