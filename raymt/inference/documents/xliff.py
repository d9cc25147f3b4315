"""Add a target to each untranslated unit of an XLIFF 1.2 or 2 file, and mark it for review."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape

from raymt.data.readers.language_codes import primary_code
from raymt.data.readers.xml import SafeParser
from raymt.errors import RaymtError
from raymt.inference.documents.job import Edit, Job
from raymt.inference.documents.messages import with_layout
from raymt.inference.documents.segments import Code, Passage, Piece, joined, written

log = logging.getLogger(__name__)

_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
_REVIEW_2 = {"state": "translated", "subState": "raymt:needs-review"}
_UNSTARTED = ("new", "needs-translation", "initial")
_HOLDERS = ("file", "body", "group", "unit")  # of the units and segments
_OPENING, _CLOSING = ("bx", "bpt", "sc", "sm"), ("ex", "ept", "ec", "em")
_ENCODING = re.compile(r"\s*<\?xml[^>]*?encoding\s*=\s*[\"'](?!utf-8)([\w.-]+)", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")


@dataclass
class _Element:
    """An element, with the places where its two tags start and end."""

    name: str
    attributes: Mapping[str, str]
    start: int
    inner_start: int = -1
    inner_end: int = -1
    end: int = -1
    children: list["_Element | str"] = field(default_factory=list)

    def get(self, key: str) -> str:
        return self.attributes.get(key, "")

    def all(self, *names: str) -> list["_Element"]:
        return [one for one in self.children if isinstance(one, _Element) and one.name in names]


def edits(text: str, job: Job) -> Iterator[Edit]:
    root = _Parser(text, job.name).root()
    version = root.get("version") or ("2" if root.get("srcLang") else "1")
    if not version.startswith(("1", "2")):
        raise RaymtError(f"{job.name} is XLIFF {version[:20]}. Export it as version 1.2 or 2.")
    second = version.startswith("2")
    keys = ("srcLang", "trgLang") if second else ("source-language", "target-language")
    wanted = []
    for file in [root] if second else root.all("file"):
        units = list(_units(file))
        new = [(unit, preserve) for unit, preserve in units if _is_new(unit, text)]
        if new and primary_code(file.get(keys[0]) or job.source) != primary_code(job.source):
            log.warning("%s says that its source language is %s.", job.name, file.get(keys[0]))
        if new and job.needs_label(file.get(keys[1]), len(new) < len(units)):
            yield _with_attributes(file, text, {keys[1]: job.target.replace("_", "-")})
        wanted += new
    sources = [(unit.all("seg-source") or unit.all("source"))[0] for unit, _ in wanted]
    passages = [
        _passage(source, text, preserve)
        for source, (_, preserve) in zip(sources, wanted, strict=True)
    ]
    outputs = job.translate(passages, [source.start for source in sources])
    for (unit, _), source, pieces in zip(wanted, sources, outputs, strict=True):
        own = text[source.inner_start : source.inner_end]
        content = own if pieces is None else written(pieces, _escape)
        yield _target(unit, source, text, content, {} if second else _REVIEW_1)
        if second:
            yield _with_attributes(unit, text, _REVIEW_2)
    if declared := _ENCODING.match(text):
        yield Edit(*declared.span(1), "UTF-8")


def count_lost_targets(existing: str, existing_name: str, text: str, name: str) -> int:
    """Return how many targets of the file `existing` are not in the file `text`."""
    return (_count_targets(existing, existing_name) - _count_targets(text, name)).total()


def _count_targets(text: str, name: str) -> Counter[tuple[str, str]]:
    """Count the non-empty targets of a file, by their unit's id and their XML."""
    text = re.sub("\r\n?", "\n", text.lstrip("\ufeff"))
    counts: Counter[tuple[str, str]] = Counter()
    stack = [_Parser(text, name).root()]
    while stack:
        element = stack.pop()
        stack += element.all(*_HOLDERS, "trans-unit", "segment")
        for target in filter(_has_content, element.all("target")):
            counts[element.get("id"), text[target.start : target.end]] += 1
    return counts


def _units(holder: _Element) -> Iterator[tuple[_Element, bool]]:
    """Yield each translatable unit or segment, and whether its white space is significant."""

    def walk(element: _Element, translate: str, space: str) -> Iterator[tuple[_Element, bool]]:
        translate, space = element.get("translate") or translate, element.get("xml:space") or space
        for child in element.all(*_HOLDERS, "trans-unit", "segment"):
            yield from walk(child, translate, space)
        for source in element.all("source")[:1]:
            if translate != "no" and _has_content(source):
                yield element, (source.get("xml:space") or space) == "preserve"

    return walk(holder, "yes", "default")


def _has_content(element: _Element) -> bool:
    """Return whether an element has text or codes. Empty markers of segments are neither."""
    return any(
        child.strip() if isinstance(child, str) else child.name != "mrk" or _has_content(child)
        for child in element.children
    )


def _is_new(unit: _Element, text: str) -> bool:
    """Return whether a unit has no target, an empty one, or a copy that awaits translation."""
    source = unit.all("source")[0]
    for target in unit.all("target")[:1]:
        state = target.get("state") or unit.get("state")
        if _has_content(target):
            own, original = (text[one.inner_start : one.inner_end] for one in (target, source))
            return state in _UNSTARTED and own == original
        return state not in ("final", "signed-off") and unit.get("approved") != "yes"
    return True


def _passage(source: _Element, text: str, preserve: bool) -> Passage:
    pieces = joined(_pieces(source, text))
    # Many tools mean their line breaks without saying so. Those that only wrap a line indent it.
    is_indented = any(isinstance(piece, str) and re.search(r"\n[ \t]", piece) for piece in pieces)
    return pieces if is_indented and not preserve else with_layout(pieces)


def _pieces(element: _Element, text: str) -> Iterator[Piece]:
    for child in element.children:
        if isinstance(child, str):
            yield child
            continue
        raw, name = text[child.start : child.end], child.name
        kept = child.get("translate") == "no" or child.get("mtype") == "protected"
        if name in ("g", "pc", "mrk") and not kept:
            opening, closing = (
                text[child.start : child.inner_start],
                text[child.inner_end : child.end],
            )
            is_segment = child.get("mtype") == "seg"
            yield Code(opening, "break" if is_segment else "open", name)
            yield from _pieces(child, text)
            yield Code(closing, "break" if is_segment else "close", name)
        elif name in _OPENING or name in _CLOSING:
            key = child.get("rid") or child.get("startRef") or child.get("id")
            yield Code(raw, "open" if name in _OPENING else "close", f"#{key}")
        elif child.get("ctype") == "lb" or child.get("subType") == "xlf:lb":
            yield Code(raw, "line")
        else:
            yield Code(raw, "break" if name == "it" else "word")


def _escape(text: str) -> str:
    return escape(text, quote=False)


def _target(
    unit: _Element, source: _Element, text: str, content: str, review: Mapping[str, str]
) -> Edit:
    """Fill a unit's target, or add one after its source, at the same indentation."""
    for target in unit.all("target")[:1]:
        tag = re.sub("/>$", ">", _with_attributes(target, text, review).text)
        name = re.split(r"[\s>]", tag[1:], maxsplit=1)[0]
        return Edit(target.start, target.end, f"{tag}{content}</{name}>")
    prefix = re.split(r"[\s>]", text[source.start + 1 : source.inner_start])[0].rpartition(":")
    name = f"{prefix[0]}{prefix[1]}target"
    space = {key: value for key, value in source.attributes.items() if key == "xml:space"}
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in {**space, **review}.items())
    indent = re.search(r"\n[ \t]*\Z|\Z", text[max(0, source.start - 200) : source.start])
    added = f"{indent[0] if indent else ''}<{name}{attributes}>{content}</{name}>"
    return Edit(source.end, source.end, added)


def _with_attributes(element: _Element, text: str, values: Mapping[str, str]) -> Edit:
    """Set attributes in an element's start tag. Its others stay as they are spelt."""
    tag = text[element.start : element.inner_start]
    tag = _ATTRIBUTE.sub(lambda found: "" if found[1] in values else found[0], tag)
    head = tag.removesuffix(">").removesuffix("/").rstrip()
    added = "".join(f' {key}="{escape(value)}"' for key, value in values.items())
    return Edit(element.start, element.inner_start, head + added + tag[len(head) :])


class _Parser(SafeParser):
    """Builds the tree of a whole file. A tag ends where whatever follows it starts."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(name, "xliff")
        self.expat.DefaultHandlerExpand = lambda _: self._advance()
        self._content = text.lstrip().encode()
        self._bytes, self._place = 0, len(text) - len(text.lstrip())
        self._stack = [_Element("", {}, 0, 0)]
        self._closed: _Element | None = None

    def root(self) -> _Element:
        self.parse(self._content, last=False)
        self.parse(b"", last=True)
        return self._stack[0].all("xliff")[0]

    def _advance(self) -> int:
        """Return the character that the parser is at, and end the last tag there."""
        self._place += len(self._content[self._bytes : self.expat.CurrentByteIndex].decode())
        self._bytes = self.expat.CurrentByteIndex
        if self._stack[-1].inner_start < 0:
            self._stack[-1].inner_start = self._place
        if self._closed:
            self._closed.end, self._closed = self._place, None
        return self._place

    def start(self, name: str, attributes: dict[str, str]) -> None:
        element = _Element(name, attributes, self._advance())
        self._stack[-1].children.append(element)
        self._stack.append(element)

    def end(self, name: str) -> None:
        self._stack[-1].inner_end = self._advance()
        self._closed = self._stack.pop()

    def data(self, text: str) -> None:
        self._advance()
        self._stack[-1].children.append(text)
