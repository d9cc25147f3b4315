"""Store tokenised text on disk, and read it through memory maps.

A store is a folder with one row for each line of text. `tokens` has all the rows' ids end to end,
`offsets` has the start of each row and the end of the last, and `store.json` describes them.
"""

import mmap
import os
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raymt.files import read_json, write_json

Ints = NDArray[np.int64]

CHUNK = 1 << 18  # rows in memory at a time, in a pass over a store

_LARGE = 1 << 22  # bytes; a larger file's pages are released after each read
_OPEN_MAPS = 128  # in a process; each holds a file descriptor
_START_AND_STOP = np.array([0, 1])  # added to row numbers, to index `offsets`


class MappedArray:
    """A read-only file of integers that is indexed like an array.

    A large file's pages are released as soon as they have been read, so that resident memory stays
    small. All readers of a file share one map, and only the most recently used maps stay open.
    """

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        facts = path.stat()
        self._file = os.fspath(path), facts.st_size, facts.st_ino, facts.st_mtime_ns
        self._dtype = dtype

    def __getitem__(self, indices: slice | Ints) -> Ints:
        mapped = _map(*self._file)
        stored = np.frombuffer(mapped or b"", self._dtype)
        if isinstance(indices, slice):
            values = stored[indices].astype(np.int64)
        else:
            values = stored.take(indices).astype(np.int64, copy=False)
        if mapped and len(mapped) > _LARGE:
            mapped.madvise(mmap.MADV_DONTNEED)
        return values


@lru_cache(_OPEN_MAPS)
def _map(path: str, size: int, *_identity: int) -> mmap.mmap | None:
    """Map a file into memory, or return None for an empty one, which cannot be mapped.

    `_identity` is only part of the cache key. It tells a file from an earlier one of the same name.
    """
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if size else None


def token_type(vocab_size: int) -> str:
    """Return the dtype in which a vocabulary's ids are stored."""
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


def joined(
    rows: Sequence[Sequence[int]], dtype: str
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Return the rows' ids end to end, and the length of each row."""
    lengths = np.fromiter(map(len, rows), "<i4", len(rows))
    return np.fromiter(chain.from_iterable(rows), dtype), lengths


class StoreWriter:
    """Writes a token store, a group of rows at a time.

    It keeps no file open, so many stores can be written at once.
    """

    def __init__(self, folder: Path, vocab_size: int = 1 << 32) -> None:
        self._folder = folder
        self._dtype = token_type(vocab_size)
        self._tokens = self.rows = self._filled = 0
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokens").write_bytes(b"")
        (folder / "offsets").write_bytes(np.zeros(1, "<i8").tobytes())

    def add(self, rows: Sequence[Sequence[int]]) -> None:
        self.add_joined(*joined(rows, self._dtype))

    def add_joined(self, tokens: NDArray[np.integer], lengths: NDArray[np.integer]) -> None:
        """Add rows that are given as their ids end to end, and the length of each."""
        with (self._folder / "tokens").open("ab") as file:
            file.write(tokens.astype(self._dtype, copy=False).tobytes())
        with (self._folder / "offsets").open("ab") as file:
            file.write((self._tokens + lengths.cumsum(dtype="<i8")).tobytes())
        if lengths.any():
            self._filled = self.rows + int(lengths.nonzero()[0][-1]) + 1
        self._tokens += int(lengths.sum())
        self.rows += len(lengths)

    def finish(self, held_out: Sequence[int] = ()) -> None:
        """Write `store.json`, which makes the store readable. `held_out` lists blanked rows."""
        facts = {"dtype": self._dtype, "rows": self.rows, "filled": self._filled}
        write_json(self._folder / "store.json", facts | {"held_out": held_out})


class TokenStore:
    """Reads the token ids of one side of a corpus. Rows are stored without EOS."""

    def __init__(self, folder: Path) -> None:
        facts = read_json(folder / "store.json")
        self.rows: int = facts["rows"]
        self.filled: int = facts["filled"]  # rows up to the last one that is not blank
        self.held_out: Ints = np.array(facts["held_out"], np.int64)  # the rows blanked by hold_out
        self._tokens = MappedArray(folder / "tokens", facts["dtype"])
        self._offsets = MappedArray(folder / "offsets", "<i8")

    def lengths(self, start: int, stop: int) -> Ints:
        """Return the number of tokens in each row from `start` up to `stop`."""
        return np.diff(self._offsets[start : stop + 1])

    def length_counts(self, limit: int) -> Ints:
        """Return a histogram [limit] of the rows' lengths. Longer rows are not counted."""
        counts = np.zeros(limit, np.int64)
        for start in range(0, self.rows, CHUNK):
            lengths = self.lengths(start, start + CHUNK)
            counts += np.bincount(lengths[lengths < limit], minlength=limit)
        return counts

    def piece_counts(self, pieces: int) -> Ints:
        """Return a histogram [pieces] of the first few million tokens."""
        return np.bincount(self._tokens[: 16 * CHUNK], minlength=pieces)

    def padded(self, rows: Ints, pad_id: int = 0) -> tuple[Ints, Ints]:
        """Return the rows' tokens [rows, longest + 1], padded with `pad_id`, and their lengths.

        The extra column leaves room for EOS.
        """
        offsets = self._offsets[rows[:, None] + _START_AND_STOP]
        lengths = offsets[:, 1] - offsets[:, 0]
        width = max(lengths.tolist()) + 1
        if width == 1:  # every row is blank, so the file of tokens may be empty
            return np.full((len(rows), 1), pad_id, np.int64), lengths
        indices = offsets[:, :1] + np.arange(width)
        is_padding = indices >= offsets[:, 1:]
        indices[is_padding] = 0
        tokens = self._tokens[indices]
        tokens[is_padding] = pad_id
        return tokens, lengths
