"""Count the rows that each cleaning rule drops, and quote the first few."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from raymt.config.schema import CLEANING_RULES
from raymt.data.cleaning.marks import CODES
from raymt.data.cleaning.verdicts import read_verdicts
from raymt.data.sides import Sides

_SAMPLES = 5  # for each rule
_LONGEST = 300  # characters of a sample's text


def summarise(sides: Sides, languages: Sequence[str], judged: Path) -> dict[str, Any]:
    """Return a file of verdicts' `rows`, its `dropped` rows by rule, and `samples` of those."""
    total, counts = 0, dict.fromkeys(CLEANING_RULES, 0)
    firsts: dict[str, list[int]] = {rule: [] for rule in CLEANING_RULES}
    for verdicts in read_verdicts(judged):
        for rule, rows in firsts.items():
            found = total + np.flatnonzero(verdicts == CODES[rule])
            counts[rule] += len(found)
            rows += found[: _SAMPLES - len(rows)].tolist()
        total += len(verdicts)
    wanted = sorted(row for rows in firsts.values() for row in rows)
    texts = {code: _lines_at(sides, code, wanted) for code in languages}
    return {
        "rows": total,
        "dropped": {rule: count for rule, count in counts.items() if count},
        "samples": [
            {"rule": rule, "row": row + 1, "text": {code: texts[code][row] for code in languages}}
            for rule, rows in firsts.items()
            for row in rows
        ],
    }


def _lines_at(sides: Sides, language: str, rows: Sequence[int]) -> dict[int, str]:
    """Return the start of the lines in some rows, which are in rising order."""
    lines, raw, done = sides.raw_lines(language), [], 0
    for row in rows:
        raw.append(next(islice(lines, row - done, None)))
        done = row + 1
    texts = sides.reader(language)(raw)
    return {row: text[:_LONGEST] for row, text in zip(rows, texts, strict=True)}
