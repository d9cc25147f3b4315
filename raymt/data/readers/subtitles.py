"""Read SubRip (SRT) subtitles, and pair the cues of several languages by their times."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raymt.data import versions
from raymt.data.readers.base import Reading, Rows
from raymt.data.source import Source
from raymt.data.text import decoded
from raymt.errors import RaymtError

# Players' formatting: tags as in HTML, and overrides such as {\an8}.
FORMATTING = re.compile(r"<(/?)(b|i|u|s|font)(?:\s[^<>\n]{0,200})?>|\{\\[^{}\n]{0,200}\}", re.I)
TIMING = re.compile(r"^ *\d+:\d+.{0,30}?(?:-[ -]? *>| \d+:\d+:\d+[,.]\d+)", re.MULTILINE)

_LONG_RUN = re.compile(r"(?<![\s\d])[\s\d]{300}")  # on which the library's search is quadratic
_TOLERANCE = 1.0  # seconds by which the starts, and the ends, of paired cues may differ
_MOST_JOINED = 3  # cues of one language in one row


@dataclass(frozen=True)
class Cue:
    """One subtitle: its times in seconds, its text, and where that text starts in the file."""

    start: float
    end: float
    text: str
    offset: int


def cues_of(text: str, name: str) -> list[Cue]:
    """Parse an SRT file whose lines end in \\n."""
    import srt

    def invalid(offset: int) -> RaymtError:
        line = text.count("\n", 0, offset) + 1
        return RaymtError(
            f"{name}, line {line} is not valid SRT. A cue has a number, then times such as "
            "00:00:01,000 --> 00:00:02,500, then its text and a blank line."
        )

    if run := _LONG_RUN.search(text.rstrip()):
        raise invalid(run.start())
    cues, position, last = [], 0, len(text.rstrip())
    while position < last:
        if not (found := srt.SRT_REGEX.match(text, position, last)):
            raise invalid(position + len(text[position:]) - len(text[position:].lstrip()))
        if stray := TIMING.search(found[5]):  # the library takes a broken cue for text
            raise invalid(found.start(5) + stray.start())
        try:
            start, end = (srt.srt_timestamp_to_timedelta(found[n]).total_seconds() for n in (2, 3))
        except (ValueError, OverflowError):
            raise invalid(found.start(2)) from None
        cues.append(Cue(start, end, found[5], found.start(5)))
        position = found.end()
    return cues


def read_srt(source: Source, reading: Reading) -> Rows:
    """Yield the cues of one file, as text in one language."""
    if reading.languages[1:]:
        raise RaymtError(
            f"{source} has subtitles in one language. Put {{lang}} where the language's code "
            "stands in the file names, as in film.{lang}.srt."
        )
    return read_srt_sides({reading.languages[0]: source}, reading)


def read_srt_sides(files: Mapping[str, Source], reading: Reading) -> Rows:
    """Yield a row for each stretch of time, with the cues that each language shows in it."""
    sides = {}
    for code, source in files.items():
        encoding = versions.encoding_used(source, reading.corpus.encoding_of(code), reading.version)
        text = "".join(decoded([source.content()], str(source), encoding))
        sides[code] = cues_of(re.sub("\r\n?", "\n", text.lstrip("\ufeff")), str(source))
    groups: Sequence[Mapping[str, Sequence[Cue]]]
    if _in_step(list(sides.values())):
        rows = zip(*sides.values(), strict=True)
        groups = [{code: [cue] for code, cue in zip(sides, row, strict=True)} for row in rows]
    else:
        groups = [group for group in map(_fitting, _overlapping(sides)) if len(group) > 1]
        _check_paired(groups, sides, reading)
    for group in groups:
        texts = {code: " ".join(cue.text for cue in cues) for code, cues in group.items()}
        cleaned = {code: reading.clean(FORMATTING.sub("", text)) for code, text in texts.items()}
        yield {code: [text] for code, text in cleaned.items() if text}


def _in_step(sides: Sequence[Sequence[Cue]]) -> bool:
    """Return whether the files have the same cues, apart from a constant delay."""
    first = sides[0]
    return all(len(side) == len(first) for side in sides) and all(
        abs(delay - (side[0].start - first[0].start)) <= _TOLERANCE
        for side in sides[1:]
        for cue, other in zip(side, first, strict=True)
        for delay in (cue.start - other.start, cue.end - other.end)
    )


def _overlapping(sides: Mapping[str, Sequence[Cue]]) -> Iterator[dict[str, list[Cue]]]:
    """Group the cues by time. A cue joins a group if its middle lies before the group's end."""
    group: dict[str, list[Cue]] = {}
    end = 0.0
    cues = ((code, cue) for code, own in sides.items() for cue in own)
    for code, cue in sorted(cues, key=lambda item: (item[1].start, item[1].end)):
        if group and (cue.start + cue.end) / 2 >= end and end - cue.start < _TOLERANCE:
            yield group
            group = {}
        group.setdefault(code, []).append(cue)
        end = max(end, cue.end)
    if group:
        yield group


def _fitting(group: Mapping[str, list[Cue]]) -> dict[str, list[Cue]]:
    """Return the languages of a group whose few cues begin and end when the group does."""
    start = min(cues[0].start for cues in group.values())
    end = max(cues[-1].end for cues in group.values())
    return {
        code: cues
        for code, cues in group.items()
        if len(cues) <= _MOST_JOINED
        and max(cues[0].start - start, end - cues[-1].end) <= _TOLERANCE
    }


def _check_paired(
    groups: Sequence[Mapping[str, Sequence[Cue]]],
    sides: Mapping[str, Sequence[Cue]],
    reading: Reading,
) -> None:
    """Note the cues that found no partner, and refuse files in which most found none."""
    for code, cues in sides.items():
        lost = len(cues) - sum(len(group.get(code, ())) for group in groups)
        fact = (
            f"{reading.corpus.path}: {lost:,} of the {len(cues):,} cues in {code} have no "
            "translation at the same time"
        )
        if 2 * lost > len(cues):
            raise RaymtError(f"{fact}. Use subtitles that were timed for the same video.")
        if lost:
            reading.note(f"{fact}, and are left out.")
