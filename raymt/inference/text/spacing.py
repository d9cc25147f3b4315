"""Restore the white space and invisible marks that were normalised for the model's input.

Indentation, trailing white space and a carriage return stay at the line's ends. A no-break space,
a tab or a direction mark inside the line is anchored to an adjacent token that the translation
also has, such as a number or a placeholder.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from raymt.data.spans import Found
from raymt.data.text import clean

_OPENERS, _CLOSERS = "\u202a\u202b\u202d\u202e\u2066\u2067\u2068", "\u202c\u2069"
_MARK = "[\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u206f]"
_SPACE = "(?:[ \t\xa0\u1680\u2000-\u200a\u205f\u3000]|\u202f(?![\u1820-\u18aa]))"
_GAP = re.compile(f"((?:{_MARK}|{_SPACE})+)")
_GAP_PARTS = re.compile(f"({_MARK}*+)((?:{_MARK}*+{_SPACE})*+)({_MARK}*)")
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u2581]+")
_TOKEN = re.compile(r"\w+|\S")


class _Gap(NamedTuple):
    """A run of white space and marks. `offset` is its position in the normalised line."""

    offset: int
    left_marks: str
    space: str
    right_marks: str


def restore_spacing(source: str, output: str, find_spans: Callable[[str], list[Found]]) -> str:
    """Return `output`, a translation of `clean(source)`, with the spacing of `source`."""
    body = _CONTROLS.sub(" ", source.rstrip("\r\n").replace("\ufeff", ""))
    line_end = "\r" * source.endswith("\r")
    if output == clean(source):
        return body + line_end
    normalised, gaps = _split_gaps(body)
    first, *inner, last = gaps
    anchors = _Anchors(normalised, output, find_spans)
    spaces = {
        position: gap.space
        for gap in inner
        if gap.space not in ("", " ") and (position := anchors.find_space(gap.offset)) is not None
    }
    marks: defaultdict[int, str] = defaultdict(str)
    for position, mark in _place_marks(gaps, anchors, len(output)):
        marks[position] += mark
    characters = (marks[i] + spaces.get(i, c) for i, c in enumerate(output))
    text = "".join(characters) + marks[len(output)]
    for _, _, span in () if unicodedata.is_normalized("NFC", body) else find_spans(body):
        text = text.replace(unicodedata.normalize("NFC", span.text), span.text)
    return first.left_marks + first.space + text + last.space + last.right_marks + line_end


def _split_gaps(line: str) -> tuple[str, list[_Gap]]:
    """Return the normalised line and its gaps. The first and the last gap are at its ends."""
    parts = _GAP.split(line)
    parts = parts[1:] if not parts[0] and parts[1:] else ["", *parts]
    parts = parts[:-1] if not parts[-1] and parts[2:] else [*parts, ""]
    texts, gaps, offset = [], [], 0
    for index in range(0, len(parts), 2):
        match = _GAP_PARTS.fullmatch(parts[index])
        assert match
        left, space, right = match.groups()
        is_first, is_last = index == 0, index == len(parts) - 1
        if not space and not is_last:  # an opening mark belongs to the text after it
            split = 0 if is_first else len(re.split(f"[{_OPENERS}]", left)[0])
            left, right = left[:split], left[split:]
        gaps.append(_Gap(offset, left, space, right))
        if not is_last:
            separator = " " * bool(space and not is_first)
            texts.append(separator + unicodedata.normalize("NFC", parts[index + 1]))
            offset += len(texts[-1])
    return "".join(texts), gaps


def _place_marks(gaps: list[_Gap], anchors: "_Anchors", length: int) -> Iterator[tuple[int, str]]:
    """Yield each mark with its position in the output. A pair is placed whole or not at all."""
    first, *inner, last = gaps
    left_marks = {gap.offset: gap.left_marks for gap in (*inner, last) if gap.left_marks}
    right_marks = {gap.offset + bool(gap.space): gap.right_marks for gap in inner}
    right_marks = {offset: m for offset, m in (right_marks | {0: first.right_marks}).items() if m}
    placed: list[tuple[int | None, str]] = []
    for offset, is_right in sorted(
        [*((offset, False) for offset in left_marks), *((offset, True) for offset in right_marks)]
    ):
        position = anchors.find_position(offset, is_right)
        if offset in (0, last.offset):  # it stays at the line's end, unless it encloses one token
            start, end = anchors.get_token(offset, is_right)
            if position is None or not (start in right_marks and end in left_marks):
                position = length if offset else 0
        placed += [(position, mark) for mark in (right_marks if is_right else left_marks)[offset]]
    stack, dropped = [], set()
    for index, (position, mark) in enumerate(placed):
        if mark in _OPENERS:
            stack.append(index)
        elif mark in _CLOSERS and stack:
            opening = placed[opener := stack.pop()][0]
            if opening is None or position is None or opening > position:
                dropped |= {opener, index}
    for index, (position, mark) in enumerate(placed):
        if position is not None and index not in dropped:
            yield position, mark


class _Anchors:
    """Maps offsets in a source to offsets in its translation, through the tokens they share."""

    def __init__(self, source: str, output: str, find_spans: Callable[[str], list[Found]]) -> None:
        self._source, self._output = source, output
        source_spans, output_spans = find_spans(source), find_spans(output)
        shared = {s.text for _, _, s in source_spans} & {s.text for _, _, s in output_spans}
        self._tokens = _tokenise(source, source_spans, shared)
        self._output_tokens = _tokenise(output, output_spans, shared)
        occurrences: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index, (start, end) in enumerate(self._tokens):
            occurrences[source[start:end]][0].append(index)
        for start, end in self._output_tokens:
            occurrences[output[start:end]][1].append(start)
        self._output_starts = {
            index: start
            for indices, starts in occurrences.values()
            if len(indices) == len(starts)
            for index, start in zip(indices, starts, strict=True)
        }

    def get_token(self, offset: int, is_right: bool) -> tuple[int, int]:
        """Return the range of the source's token on one side of `offset`."""
        return self._tokens[self._find_index(offset, is_right)]

    def find_position(self, offset: int, is_right: bool) -> int | None:
        """Return the output offset for `offset`, relative to the token on one side of it.

        A translated token has no anchor, unless both texts have the same number of tokens.
        """
        index = self._find_index(offset, is_right)
        start, end = self._tokens[index]
        if index in self._output_starts:
            return self._output_starts[index] + offset - start
        if len(self._tokens) == len(self._output_tokens) and offset in (start, end):
            return self._output_tokens[index][offset == end]
        return None

    def find_space(self, offset: int) -> int | None:
        """Return the offset of the output's space that corresponds to the one at `offset`."""
        candidates = []
        for is_right in (False, True):
            position = self.find_position(offset + is_right, is_right)
            if position and self._output.startswith(" ", position - is_right):
                index = self._find_index(offset + is_right, is_right)
                start, end = self._tokens[index]
                is_punctuation = end - start == 1 and not self._source[start].isalnum()
                is_translated = index not in self._output_starts
                candidates.append((is_translated, is_punctuation, position - is_right))
        return min(candidates)[2] if candidates else None

    def _find_index(self, offset: int, is_right: bool) -> int:
        character = offset if is_right else offset - 1
        return bisect_right(self._tokens, character, key=lambda token: token[0]) - 1


def _tokenise(text: str, spans: list[Found], shared: Collection[str]) -> list[tuple[int, int]]:
    """Return the ranges of the `shared` spans, and of the words and punctuation between them."""
    tokens: list[tuple[int, int]] = []
    offset = 0
    for start, end, span in spans:
        if span.text in shared:
            tokens += [*(m.span() for m in _TOKEN.finditer(text, offset, start)), (start, end)]
            offset = end
    return tokens + [match.span() for match in _TOKEN.finditer(text, offset)]
