"""Read corpora with a line-aligned file for each language: plain, or IWSLT's `train.tags`."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations, zip_longest

from raymt.data.readers.base import Rows
from raymt.data.source import Source
from raymt.data.text import read_lines
from raymt.errors import RaymtError

_FIELDS = "url|keywords|speaker|talkid|title|description|reviewer|translator"
_METADATA = re.compile(
    rf"<({_FIELDS})(?: [^<>]{{0,500}})?(?:/>|>.*</\1>)|</?(?:doc|transcript)(?: [^<>]*)?>"
)


def side_lines(source: Source, encoding: str, tagged: bool, version: int) -> Iterator[str]:
    """Yield one file's cleaned lines. If it is `tagged`, IWSLT's metadata lines are dropped."""
    lines = read_lines(source, encoding, version)
    if not tagged:
        return lines
    return (
        line.removeprefix("<transcript>").removesuffix("</transcript>").strip()
        for line in lines
        if not _METADATA.fullmatch(line)
    )


def aligned_rows(sides: Mapping[tuple[str, Source], Iterator[str]]) -> Rows:
    """Join the lines of several files into rows, and then check that the files' lengths agree.

    `sides` is keyed by language and file. A language's first file is its text, and any later ones
    are further references.
    """
    lines = dict.fromkeys(sides, 0)
    filled = dict.fromkeys(sides, 0)  # the lines up to the last one that has text
    main = {side[0]: side for side in reversed(list(sides))}  # each language's first file
    blank = 0
    for texts in zip_longest(*sides.values()):
        row: dict[str, list[str]] = {}
        for side, text in zip(sides, texts, strict=True):
            lines[side] += text is not None
            if text:
                filled[side] = lines[side]
                if side[0] in row or side == main[side[0]]:
                    row.setdefault(side[0], []).append(text)
        if not row:
            blank += 1  # blank rows are yielded only once a row with text follows
        elif None not in texts:
            yield from ({} for _ in range(blank))
            yield row
            blank = 0
    check_aligned({str(side[1]): (lines[side], filled[side]) for side in sides})


def check_aligned(counts: Mapping[str, tuple[int, int]]) -> None:
    """Raise an error unless the files have the same number of lines.

    `counts` has each file's number of lines with and without its trailing blank ones. It is enough
    that either of the two agrees.
    """
    for a, b in combinations(counts, 2):
        if counts[a][0] != counts[b][0] and counts[a][1] != counts[b][1]:
            raise RaymtError(
                f"{a} has {counts[a][1]:,} lines, but {b} has {counts[b][1]:,}. The files of a "
                "corpus must match line for line: look for a lost or a split line."
            )
