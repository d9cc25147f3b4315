"""Cut a passage into segments for the model, with short tags in place of its inline codes.

The model never sees a document's own markup, and never writes any. It only places the tags, for
which the source's codes are then put back. Everything else that it writes is text.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from raymt.data.readers.xml import MAX_DEPTH
from raymt.data.text import clean, one_line

# word: it stands for content, as inline code or %s does
# mark: it shows nothing that is read, as an anchor or a comment
# open, close: the two ends of a pair, which have the same name
# line: a line break, which ends a segment unless the sentence goes on
# break: it ends a segment, and stays where it is
Role = Literal["word", "mark", "open", "close", "line", "break"]

_TAG = re.compile(r"(</?g\d+>|<x\d+/>|\{x\d+\})")
_COLLAPSIBLE_SPACE = re.compile("[^\\S\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
_UNWRITABLE = re.compile("[\ud800-\udfff\ufffe\uffff]")
_SPACE_AFTER_OPENING = re.compile(r"(?<!>)((?:<g\d+>)++) ")
_SPACE_BEFORE_CLOSING = re.compile(r" ((?:</g\d+>)++)")


@dataclass(frozen=True)
class Code:
    """A piece of inline markup, as the document spells it."""

    raw: str
    role: Role = "word"
    name: str = ""
    ordered: bool = False  # it may not change places with others that are, as %s and %d may not


Piece = str | Code  # text is as a reader sees it, without the format's escapes
Passage = Sequence[Piece]


def with_codes(
    text: str, pattern: re.Pattern[str], code: Callable[[re.Match[str]], Piece] | None = None
) -> list[Piece]:
    """Split a text at the matches of a pattern, each of which becomes a code."""
    pieces: list[Piece] = []
    done = 0
    for found in pattern.finditer(text):
        pieces += [text[done : found.start()], code(found) if code else Code(found[0])]
        done = found.end()
    return [piece for piece in (*pieces, text[done:]) if piece]


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Return the pieces with neighbouring texts joined, and without empty ones."""
    result: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        own = list(run)
        result += ["".join(map(str, own))] if is_text else own
    return result


def written(pieces: Passage, escape: Callable[[str], str]) -> str:
    """Return a passage as the document spells it."""
    return "".join(escape(p) if isinstance(p, str) else p.raw for p in joined(pieces))


def has_letters(piece: Piece) -> bool:
    return isinstance(piece, str) and any(map(str.isalpha, piece))


def collapse_spaces(text: str) -> str:
    """Replace each run of white space by one space. Typographic and no-break spaces stay."""
    return _COLLAPSIBLE_SPACE.sub(" ", text).strip()


def as_text(output: str) -> str:
    """Return a model's output on one line, without the characters that no format can hold."""
    return one_line(_UNWRITABLE.sub("", output))


class Segment:
    """Text that is translated as a whole, with the codes inside it."""

    def __init__(self, pieces: Passage) -> None:
        self.pieces = pieces
        self._tags: dict[str, Piece] = {}
        numbers: dict[str, int] = {}  # of the pairs
        parts = []
        for piece in pieces:
            if isinstance(piece, str):  # its text may look like one of the tags
                parts.append(_TAG.sub(lambda found: self._single("{x%d}", found[0]), piece))
            elif piece.role in ("open", "close"):
                number = numbers.setdefault(piece.name, len(numbers) + 1)
                parts.append(f"<g{number}>" if piece.role == "open" else f"</g{number}>")
                self._tags[parts[-1]] = piece
            else:
                shape = {"word": "{x%d}", "line": " <x%d/> "}.get(piece.role, "<x%d/>")
                parts.append(self._single(shape, piece))
        self.line = collapse_spaces("".join(parts))  # what the translator gets

    def _single(self, shape: str, piece: Piece) -> str:
        tag = shape % (len(self._tags) + 1)
        self._tags[tag.strip()] = piece
        return tag

    def restored(self, output: str) -> Passage | None:
        """Return the pieces of a translation, or None if its tags are not the source's."""
        output = as_text(output)
        if output in (self.line, clean(self.line)):
            return self.pieces
        output = _SPACE_BEFORE_CLOSING.sub(r"\1 ", _SPACE_AFTER_OPENING.sub(r" \1", output))
        parts = _TAG.split(one_line(output))
        texts, tags = parts[::2], parts[1::2]
        if sorted(tags) != sorted(self._tags) or not "".join(texts).strip():
            return None
        if _parents(tags) != _parents(self._tags) or re.search(r"<g\d+> ?</g", output):
            return None
        in_order = (code for code in self._tags.values() if isinstance(code, Code) and code.ordered)
        pieces: list[Piece] = [*parts]
        for place in range(1, len(parts), 2):
            code = self._tags[parts[place]]
            pieces[place] = next(in_order) if isinstance(code, Code) and code.ordered else code
            if _role(code) == "line":
                before, after = str(pieces[place - 1]).rstrip(), parts[place + 1].lstrip()
                if not (before or place > 1) or not (after or place < len(parts) - 2):
                    return None  # the segment would start or end with an empty line
                pieces[place - 1], pieces[place + 1] = before, after
        return pieces


def _parents(tags: Iterable[str]) -> dict[str, str] | None:
    """Return the pair that lies directly around each pair, or None if they do not nest."""
    parents, stack = {}, [""]
    for tag in tags:
        if tag.startswith("<g"):
            parents[tag] = stack[-1]
            stack.append(tag)
        elif tag.startswith("</") and stack.pop() != tag.replace("/", ""):
            return None
    return parents


def cut(passage: Passage) -> Iterator[Piece | Segment]:
    """Yield a passage's segments, and the pieces between them that stay as they are."""
    pieces = _paired(_with_lines_settled(joined(passage)))
    for is_break, run in groupby(pieces, key=lambda piece: _role(piece) == "break"):
        stretch = list(run)
        if is_break or not any(map(has_letters, stretch)):
            yield from stretch
            continue
        stretch = [part for piece in stretch for part in _spaces_apart(piece)]
        low, high = _core(stretch)
        yield from (*stretch[:low], Segment(joined(stretch[low:high])), *stretch[high:])


def _role(piece: Piece) -> str:
    if isinstance(piece, Code):
        return piece.role
    return "text" if piece.strip() else "space"


def _spaces_apart(piece: Piece) -> list[Piece]:
    if not isinstance(piece, str):
        return [piece]
    return [part for part in piece.partition(piece.strip() or piece) if part]


def _core(stretch: Passage) -> tuple[int, int]:
    """Return the range that is left without the spaces, marks and pairs around all of the text."""
    shown = [n for n, piece in enumerate(stretch) if _role(piece) not in ("space", "mark", "line")]
    while True:
        # Punctuation outside a pair stays there, as the colon does in <b>Note</b>:
        solid = [
            n for n in shown if _role(stretch[n]) != "text" or re.search(r"\w", str(stretch[n]))
        ]
        if not _are_pair(stretch[solid[0]], stretch[solid[-1]]):
            return shown[0], shown[-1] + 1
        shown = [n for n in shown if solid[0] < n < solid[-1]]


def _are_pair(first: Piece, last: Piece) -> bool:
    return isinstance(first, Code) and isinstance(last, Code) and first.name == last.name != ""


def _with_lines_settled(pieces: Passage) -> Iterator[Piece]:
    """Turn each line break into a break, unless a small letter goes on with the sentence."""
    for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
        goes_on = (
            isinstance(before, str)
            and isinstance(after, str)
            and (before.rstrip()[-1:].isalnum() or before.rstrip().endswith(","))
            and after.lstrip()[:1].islower()
        )
        if isinstance(piece, Code) and piece.role == "line" and not goes_on:
            piece = Code(piece.raw, "break")
        yield piece


def _paired(pieces: Iterable[Piece]) -> list[Piece]:
    """Give each pair a name of its own, and turn the codes that are in no pair into breaks.

    To leave the model few tags, a pair without text becomes one code, and a pair that holds only
    another pair is merged with it.
    """
    result: list[Piece] = []
    stack: list[tuple[int, Code]] = []  # the open codes, after their places
    last_text = -1

    def give_up() -> None:
        for place, code in stack:
            result[place] = Code(code.raw, "break")
        stack.clear()

    for number, piece in enumerate(pieces):
        if isinstance(piece, str):
            last_text = len(result) if piece.strip() else last_text
            result.append(piece)
        elif piece.role == "close" and stack and stack[-1][1].name == piece.name:
            start, opening = stack.pop()
            inner = result[start + 1 :]
            if last_text < start:
                role: Role = "word" if "word" in map(_role, inner) else "mark"
                result[start:] = [Code(written([opening, *inner, piece], str), role)]
                continue
            whole, ends = [opening, *inner, piece], 1 + _are_pair(inner[0], inner[-1])
            before, after = written(whole[:ends], str), written(whole[-ends:], str)
            name, inner = str(number), whole[ends:-ends]
            result[start:] = [Code(before, "open", name), *inner, Code(after, "close", name)]
            last_text = len(result) - 1
        elif piece.role in ("close", "break") or len(stack) >= MAX_DEPTH:
            give_up()
            result.append(Code(piece.raw, "break"))
        else:
            stack += [(len(result), piece)] * (piece.role == "open")
            result.append(piece)
    give_up()
    return result
