"""Find the rows that repeat an earlier row's hash, in memory that does not grow with their number.

The hashes are first dealt into files by their value, so that equal ones meet in one small file.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raymt.data.token_store import Ints

PARTITION = 1 << 19  # rows in a file, on average, and the most that are read at a time

_RECORD = np.dtype([("hash", "<u8"), ("row", "<i8")])


class DuplicateFinder:
    """Takes up to `most` rows' hashes, in order, and keeps them in an empty `scratch` folder."""

    def __init__(self, scratch: Path, most: int) -> None:
        self._scratch, self._files = scratch, max(1, math.ceil(most / PARTITION))

    def add(self, hashes: NDArray[np.uint64], rows: Ints) -> None:
        records = np.empty(len(rows), _RECORD)
        records["hash"], records["row"] = hashes, rows
        numbers = hashes % np.uint64(self._files)
        order = np.argsort(numbers, kind="stable")
        used, starts = np.unique(numbers[order], return_index=True)
        for number, part in zip(used.tolist(), np.split(records[order], starts[1:]), strict=False):
            with (self._scratch / str(number)).open("ab") as file:
                file.write(part.tobytes())

    def repeats(self) -> Iterator[Ints]:
        """Yield every row but the first of each hash, in groups that each keep the rows' order."""
        for path in sorted(self._scratch.iterdir()):
            seen = np.zeros(0, np.uint64)
            with path.open("rb") as file:  # in parts, since one pair may fill a whole corpus
                while len(records := np.fromfile(file, _RECORD, PARTITION)):
                    hashes = np.concatenate([seen, records["hash"]])
                    is_repeat, before = np.ones(len(hashes), bool), len(seen)
                    seen, firsts = np.unique(hashes, return_index=True)
                    is_repeat[firsts] = False
                    yield records["row"][is_repeat[before:]]
