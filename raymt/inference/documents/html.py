"""Translate the text of an HTML page or fragment, which Python's html.parser cuts into tokens."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from typing import Literal, NamedTuple

from raymt.data.readers.xml import declared_encoding
from raymt.errors import RaymtError
from raymt.inference.documents.job import Edit, Job
from raymt.inference.documents.segments import Code, Passage, Piece, with_codes, written

TEMPLATE = r"\{\{[^{}]{0,500}\}\}|\{%[^{}]{0,500}%\}"  # as in Jinja, Liquid and Hugo

_INLINE = frozenset(
    "a abbr acronym b bdi bdo big cite data del dfn em font i ins mark nobr q s small span strike "
    "strong sub sup time u".split()
)
_KEPT_INLINE = frozenset("code kbd math samp svg tt var".split())
_RAW_TEXT = ("script", "style", "textarea", "xmp", "iframe", "noembed", "noframes")
_KEPT = _KEPT_INLINE | {"pre", "listing", *_RAW_TEXT}
_VOID = frozenset("area base br col embed hr img input link meta param source track wbr".split())
_END_IS_OPTIONAL = frozenset("dd dt li option p td th tr".split())
_SPECIAL = re.compile(rf"{TEMPLATE}|&#?\w{{1,32}};")
_CHARSET = r"(?is).{0,4000}?<meta\s[^<>]{0,200}?charset\s*=\s*[\"']?([\w.-]+)"


class Token(NamedTuple):
    """A tag, or else anything between tags, which has its `pieces`."""

    raw: str
    kind: Literal["start", "end", "empty", "other"] = "other"
    name: str = ""
    kept: bool = False  # the element is not translated, and neither is anything inside it
    pieces: Passage = ()
    hidden: bool = False  # words must not move into the element, where they would not be seen


class Block(NamedTuple):
    """A passage, after the range of the document's characters that it has."""

    start: int
    end: int
    pieces: Passage


def encoding_of(content: bytes, named: str) -> str:
    declared = declared_encoding(content, named, re.compile(_CHARSET.encode()))
    return "cp1252" if declared == "iso8859-1" != named else declared  # as browsers read it


def edits(text: str, job: Job) -> Iterator[Edit]:
    yield from translated(list(blocks(text, job.name)), job)
    if (declared := re.match(_CHARSET, text)) and declared[1].lower() not in ("utf-8", "utf8"):
        yield Edit(*declared.span(1), "utf-8")


def translated(found: Sequence[Block], job: Job) -> Iterator[Edit]:
    outputs = job.translate([one.pieces for one in found], [one.start for one in found])
    for block, pieces in zip(found, outputs, strict=True):
        if pieces is not None:
            yield Edit(block.start, block.end, written(pieces, _escape))


def blocks(text: str, name: str, offset: int = 0) -> Iterator[Block]:
    """Yield the passages between block-level tags. `offset` is the text's place in its file."""
    tokens = tokenise(text, name)
    # Markdown knows some blocks of HTML only by their starting with a tag on a line of its own.
    pinned = bool(tokens) and tokens[0].kind != "other" and _ends_line(text, len(tokens[0].raw))
    start = end = offset
    pieces: list[Piece] = []
    for token in as_pieces(tokens):
        first = token.pieces[0] if token.pieces else ""
        if pinned or (isinstance(first, Code) and first.role == "break" and first.raw):
            if pieces:
                yield Block(start, end, pieces)
            start, pieces, pinned = end + len(token.raw), [], False
        else:
            pieces += token.pieces
        end += len(token.raw)
    if pieces:
        yield Block(start, end, pieces)


def _ends_line(text: str, place: int) -> bool:
    return bool(re.compile(r"[^\S\n]*\n").match(text, place))


def entity(raw: str) -> Piece:
    """Return an entity as its character, or as a code if it is a symbol such as © or unknown."""
    text = html.unescape(raw)
    is_symbol = text not in "<>" and unicodedata.category(text[0]).startswith("S")
    return Code(raw) if is_symbol or (text.endswith(";") and len(text) > 1) else text


def as_pieces(tokens: Sequence[Token]) -> Iterator[Token]:
    """Yield the tokens, each with its pieces. An element that is kept becomes a single token."""
    place, after_link = 0, False
    while place < len(tokens):
        token = tokens[place]
        end = _end_of(tokens, place) if token.kept and token.kind == "start" else place + 1
        raw, place = "".join(one.raw for one in tokens[place:end]), end
        pieces = token.pieces if token.kind == "other" else [_code(token, raw)]
        if token.name == "a" and token.kind == "start" and after_link:
            pieces = [Code("", "break"), *pieces]  # a row of links is a menu, and no sentence
        if token.kind == "other":
            after_link &= not any(c.isalpha() or c == "," for c in html.unescape(raw))
        else:
            after_link = (token.name, token.kind) == ("a", "end")
        yield Token(raw, pieces=pieces)


def _code(tag: Token, raw: str) -> Code:
    if tag.name == "br":
        return Code(raw, "line")
    if tag.name in ("img", "wbr") or (tag.name in _INLINE and tag.kind == "empty"):
        return Code(raw, "mark")
    if tag.kept and tag.name in _INLINE | _KEPT_INLINE:
        return Code(raw)
    if tag.name in _INLINE and not tag.hidden:
        return Code(raw, "open" if tag.kind == "start" else "close", tag.name)
    return Code(raw, "break")


def _end_of(tokens: Sequence[Token], start: int) -> int:
    """Return the place after the last token of the element that starts at `start`."""
    name, inside = tokens[start].name, Counter[str]()
    may_be_unclosed = name in _END_IS_OPTIONAL or name in _INLINE or name in _KEPT_INLINE
    for place in range(start + 1, len(tokens)):
        token = tokens[place]
        if token.kind == "start":
            nested = any(inside[holder] for holder in ("ul", "ol", "dl", "table"))
            if token.name == name and name in _END_IS_OPTIONAL and not nested:
                return place
            inside[token.name] += 1
        elif token.kind == "end":
            if inside[token.name]:
                inside[token.name] -= 1
            elif token.name == name:
                return place + 1
            elif may_be_unclosed and token.name not in _INLINE:
                return place
    return len(tokens)


def tokenise(text: str, name: str) -> list[Token]:
    """Cut HTML into tokens, whose `raw` texts together are all of it."""
    parser = _Tokeniser(text)
    with suppress(AssertionError, ValueError):  # as for <![ with no known keyword
        parser.feed(f"{text}<end>")  # this tag is not found if another has no end
    starts = [start for start, _ in parser.found]
    if starts[-1:] != [len(text)]:
        stop = parser.place() if parser.place() < len(text) else starts[-1]
        line = text.count("\n", 0, stop) + 1
        raise RaymtError(
            f"{name} is not valid HTML: a tag, a comment or a script in line {line} has "
            "no end. It may be cut short."
        )
    tokens = []
    for start, end, (_, token) in zip([0, *starts[1:]], starts[1:], parser.found, strict=False):
        raw = text[start:end]
        if token is None:
            tokens.append(Token(raw, pieces=list(_text_pieces(raw))))
        elif token.kind == "other":
            tokens.append(Token(raw, pieces=[Code(raw, "mark")]))
        else:
            tokens.append(token._replace(raw=raw))
    return tokens


def _text_pieces(raw: str) -> Iterator[Piece]:
    for piece in with_codes(raw, _SPECIAL):
        if isinstance(piece, str):
            yield html.unescape(piece)
        else:
            yield entity(piece.raw) if piece.raw.startswith("&") else piece


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\xa0", "&nbsp;")


class _Tokeniser(HTMLParser):
    """Lists where each token starts. Text has None for its token."""

    CDATA_CONTENT_ELEMENTS = _RAW_TEXT  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__()
        self.found: list[tuple[int, Token | None]] = []
        self._lines = [0, *(end.end() for end in re.finditer("\n", text))]

    def place(self) -> int:
        line, column = self.getpos()
        return self._lines[line - 1] + column

    def handle_starttag(self, tag: str, attrs: Iterable[tuple[str, str | None]]) -> None:
        values = {key: (value or "").lower() for key, value in attrs}
        marked = values.get("translate") == "no" or "notranslate" in values.get("class", "").split()
        token = Token("", "empty" if tag in _VOID else "start", tag, marked or tag in _KEPT)
        self.found.append((self.place(), token._replace(hidden="hidden" in values)))

    def handle_startendtag(self, tag: str, attrs: Iterable[tuple[str, str | None]]) -> None:
        self.found.append((self.place(), Token("", "empty", tag)))

    def handle_endtag(self, tag: str) -> None:
        self.found.append((self.place(), Token("", "end", tag)))

    def handle_data(self, data: str) -> None:
        if not self.found or self.found[-1][1] is not None:
            self.found.append((self.place(), None))

    def handle_comment(self, data: str) -> None:
        self.found.append((self.place(), Token("")))

    def handle_decl(self, decl: str) -> None:
        self.found.append((self.place(), Token("", "empty")))

    def handle_pi(self, data: str) -> None:
        self.handle_comment(data)

    def unknown_decl(self, data: str) -> None:
        self.handle_comment(data)
