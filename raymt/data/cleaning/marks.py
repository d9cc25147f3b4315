"""Reduce each line to its marks, which are all that the cleaning rules need to know of it."""

import hashlib
import html
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raymt.config.schema import CLEANING_RULES
from raymt.data import versions
from raymt.data.cleaning.language import LineJudge
from raymt.data.cleaning.numbers import number_bits
from raymt.data.held_out import sentence_key
from raymt.data.shards import Arrays
from raymt.files import read_json, write_json

# `key` is the hash of the line's `sentence_key`, or 0 for a blank line, and `strict_key` is that of
# its `get_strict_key`. `numbers` and `forms` are its `number_bits`, and `fault` is the code of the
# rule that its script or language breaks.
MARK = np.dtype(
    [("key", "<u8"), ("strict_key", "<u8"), ("numbers", "<u8"), ("forms", "<u8"), ("fault", "u1")]
)
CODES = {None: 0} | {rule: code for code, rule in enumerate(CLEANING_RULES, 1)}

Marks = NDArray[Any]

_LONGEST = 2000  # characters of a line in which its numbers and words are looked for


def key_hash(key: str) -> int:
    """Return a 64-bit hash that is not 0, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) or 1


def get_strict_key(line: str) -> str:
    """Return a line without the case of its first letter, and without a final stop or `!`.

    Any other difference can change the meaning, as between 1.5 and 15, or C# and C++.
    """
    return (line[:1].lower() + line[1:]).rstrip(" .!。！") or line


def mark(judge: LineJudge, version: int, lines: list[str]) -> Arrays:
    """Return the `marks` of a shard's lines, under the data version `version`."""
    found = [_marks_of(line, judge, version) if line else (0, 0, 0, 0, 0) for line in lines]
    return {"marks": np.array(found, MARK)}


def _marks_of(line: str, judge: LineJudge, version: int) -> tuple[int, ...]:
    text = html.unescape(line[:_LONGEST])  # &#228; is a letter, and no number
    key = key_hash(sentence_key(line))
    strict_key = key_hash(get_strict_key(line)) if version >= versions.STRICT else key
    return key, strict_key, *number_bits(text), CODES[judge.fault(text, version)]


def write_marks(folder: Path, shards: Iterable[Marks]) -> None:
    """Write a text's marks into a folder, with its numbers of lines."""
    rows = filled = 0
    with (folder / "marks").open("wb") as file:
        for marks in shards:
            file.write(marks.tobytes())
            if marks["key"].any():
                filled = rows + int(marks["key"].nonzero()[0][-1]) + 1
            rows += len(marks)
    write_json(folder / "lines.json", [rows, filled])


def count_lines(folder: Path) -> tuple[int, int]:
    """Return a marked text's number of lines, with and without its trailing blank ones."""
    rows, filled = read_json(folder / "lines.json")
    return rows, filled


def read_marks(folder: Path, start: int, count: int) -> Marks:
    return np.fromfile(folder / "marks", MARK, count, offset=start * MARK.itemsize)
