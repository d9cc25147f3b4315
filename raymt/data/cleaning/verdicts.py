"""Decide from their marks which lines and sentence pairs are dropped.

A file of verdicts has a byte for each row: 0 to keep it, or else the code of the rule that drops
it. It ends at the last row that has text.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raymt.config.schema import CLEANING_RULES
from raymt.data.cleaning.duplicates import DuplicateFinder
from raymt.data.cleaning.marks import CODES, Marks, count_lines, key_hash, read_marks
from raymt.data.cleaning.numbers import disagree
from raymt.data.token_store import CHUNK, Ints
from raymt.files import read_json, write_json

Verdicts = NDArray[np.uint8]

_CORPUS = 1 << 40  # above any row, so that corpus * _CORPUS + row names a row of any corpus
_WINDOW = 1 << 24  # rows of a file of verdicts that are mapped into memory at a time
_ODD = np.uint64(0x9E3779B97F4A7C15)  # makes a pair's hash differ from that of its mirror image


class Judged(NamedTuple):
    """One side of a corpus, with each line judged on its own."""

    marks: Path  # a folder
    verdicts: Path
    kept: int  # lines that are not blank
    dropped: dict[str, int]  # by rule


Both = tuple[Judged, Judged]


def judge_lines(folder: Path, marked: Path, held_out: frozenset[str]) -> None:
    """Write each line's verdict: overlap with the `held_out` keys, script or language."""
    watched = np.fromiter(map(key_hash, held_out), np.uint64, len(held_out))
    total = count_lines(marked)[1]
    counts = np.zeros(len(CODES), np.int64)
    with (folder / "lines").open("wb") as file:
        for start in range(0, total, CHUNK):
            marks = read_marks(marked, start, min(CHUNK, total - start))
            verdicts = np.where(np.isin(marks["key"], watched), CODES["overlap"], marks["fault"])
            file.write(verdicts.astype(np.uint8).tobytes())
            counts += np.bincount(verdicts[marks["key"] != 0], minlength=len(CODES))
    write_json(folder / "counts.json", counts.tolist())


def judged_lines(folder: Path, marked: Path) -> Judged:
    """Open what `judge_lines` left in a folder."""
    kept, *counts = read_json(folder / "counts.json")
    dropped = {rule: count for rule, count in zip(CLEANING_RULES, counts, strict=True) if count}
    return Judged(marked, folder / "lines", kept, dropped)


def judge_pairs(folder: Path, corpora: Sequence[Both], rules: Sequence[str]) -> None:
    """Write the verdicts on a language pair's corpora, in files that are named 0, 1 and so on.

    Of equal pairs, the first that no other rule drops is kept, whichever corpora have the others.
    """
    totals = [max(count_lines(side.marks)[1] for side in both) for both in corpora]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        finder = DuplicateFinder(Path(scratch), sum(totals))
        for number, (both, total) in enumerate(zip(corpora, totals, strict=True)):
            with (folder / str(number)).open("wb") as file:
                for start in range(0, total, CHUNK):
                    a, b = (_read(side, start, min(CHUNK, total - start)) for side in both)
                    whole = (a["key"] != 0) & (b["key"] != 0)  # the index counts the rest as blank
                    verdicts = _first_broken(a, b, rules) * whole
                    file.write(verdicts.tobytes())
                    if "duplicates" in rules:
                        kept = np.flatnonzero(whole & (verdicts == 0))
                        hashes = a["strict_key"][kept] * _ODD + b["strict_key"][kept]
                        finder.add(hashes, number * _CORPUS + start + kept)
        for rows in finder.repeats():
            _drop_duplicates(folder, rows)


def read_verdicts(path: Path) -> Iterator[Verdicts]:
    """Yield a file's verdicts, a chunk at a time."""
    with path.open("rb") as file:
        while content := file.read(CHUNK):
            yield np.frombuffer(content, np.uint8)


def _read(side: Judged, start: int, count: int) -> Marks:
    """Return some lines' marks, with their verdicts as their `fault`."""
    marks = read_marks(side.marks, start, count)
    verdicts = np.fromfile(side.verdicts, np.uint8, count, offset=start)
    marks["fault"][: len(verdicts)] = verdicts
    return marks


def _first_broken(a: Marks, b: Marks, rules: Sequence[str]) -> Verdicts:
    """Return the code of the first rule that each pair breaks, leaving duplicates aside."""
    broken = {rule: (a["fault"] == CODES[rule]) | (b["fault"] == CODES[rule]) for rule in rules}
    # Two sides that differ in the punctuation of a number, as 1,200.50 and 1.200,50, are no copy.
    is_same_text = (a["strict_key"] == b["strict_key"]) | (a["numbers"] == 0)
    broken["copies"] = (a["key"] == b["key"]) & is_same_text
    broken["numbers"] = disagree(a["numbers"], a["forms"], b["numbers"], b["forms"])
    verdicts = np.zeros(len(a), np.uint8)
    for rule in reversed(CLEANING_RULES):
        if rule in rules:
            verdicts[broken[rule]] = CODES[rule]
    return verdicts


def _drop_duplicates(folder: Path, rows: Ints) -> None:
    """Change the verdicts on these rows of the corpora, which are in rising order."""
    windows, starts = np.unique(rows // _WINDOW, return_index=True)
    for window, own in zip(windows.tolist(), np.split(rows, starts[1:]), strict=False):
        number, offset = divmod(window * _WINDOW, _CORPUS)
        places = own % _WINDOW
        verdicts = np.memmap(folder / str(number), np.uint8, "r+", offset, int(places[-1]) + 1)
        verdicts[places] = CODES["duplicates"]
