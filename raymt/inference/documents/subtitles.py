"""Translate SubRip (SRT) subtitles cue by cue. Their numbers and times stay."""

import re
from collections.abc import Iterator

from raymt.data.readers.subtitles import FORMATTING, TIMING, cues_of
from raymt.inference.documents.job import Edit, Job
from raymt.inference.documents.segments import Code, Passage, collapse_spaces, with_codes, written

_DASH = r"(?:<[^<>\n]*>|\{[^{}\n]*\})*+[-–—]"  # that starts a speaker's turn
_TURN = re.compile(rf"\S.*(?:\n(?!{_DASH}).*\S.*)*")
_MARKUP = re.compile(rf"{FORMATTING.pattern}|<[^<>\n]*>|[<>{{}}\\]+|^[-–—]|(?<=[>}}])[-–—]", re.I)
# SRT has no escapes, so what a player would take for markup becomes a similar character.
_HARMLESS = str.maketrans("<>{}\\\n", "‹›()/ ")
_NEXT_CUE = re.compile(rf"{TIMING.pattern}|\n\d+[:,.]\d+[:,.]\d", re.MULTILINE)  # to a parser
_KEPT_SPACE = "\0"  # no document has this character


def edits(text: str, job: Job) -> Iterator[Edit]:
    turns = [
        (cue.offset, turn) for cue in cues_of(text, job.name) for turn in _TURN.finditer(cue.text)
    ]

    def spelt(index: int, pieces: Passage) -> str:
        return _wrapped(pieces, turns[index][1][0].count("\n") + 1)

    passages = [with_codes(turn[0], _MARKUP, _code) for _, turn in turns]
    done = job.translate(
        passages,
        [offset + turn.start() for offset, turn in turns],
        lambda index, pieces: not _NEXT_CUE.search(spelt(index, pieces)),
    )
    for index, ((offset, turn), pieces) in enumerate(zip(turns, done, strict=True)):
        if pieces is not None:
            yield Edit(offset + turn.start(), offset + turn.end(), spelt(index, pieces))


def _code(found: re.Match[str]) -> Code:
    closing, name = found.groups()
    if name:
        return Code(found[0], "close" if closing else "open", name.lower())
    return Code(found[0], "mark" if found[0].startswith(("{\\", "-", "–", "—")) else "word")


def _wrapped(pieces: Passage, count: int) -> str:
    """Return a passage on `count` lines of even length, as far as it has spaces."""
    whole = [p if isinstance(p, str) else Code(p.raw.replace(" ", _KEPT_SPACE)) for p in pieces]
    words = collapse_spaces(written(whole, lambda text: text.translate(_HARMLESS))).split(" ")
    sizes = [len(re.sub(r"<[^<>]*>|\{[^{}]*\}", "", word)) + 1 for word in words]
    lines: list[list[str]] = [[]]
    done, share = 0, sum(sizes) / count
    for word, size in zip(words, sizes, strict=True):
        if lines[-1] and len(lines) < count and done + size / 2 > share * len(lines):
            lines.append([])
        lines[-1].append(word)
        done += size
    return "\n".join(map(" ".join, lines)).replace(_KEPT_SPACE, " ")
