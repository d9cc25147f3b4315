"""Read TMX and WMT's XML, as a stream of small elements.

The parser is expat. It never expands or fetches an entity, so a file from anywhere is safe to read.
"""

import codecs
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from html.entities import html5
from itertools import chain
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from raymt.data import versions
from raymt.data.readers.base import Reading, Rows, too_long
from raymt.data.source import Source
from raymt.data.text import MAX_LINE, decoded
from raymt.errors import RaymtError

MAX_DEPTH = 100

_DECLARED = re.compile(rb"\s*<\?xml[^>]{0,200}encoding\s*=\s*[\"']([\w.-]+)")
# XML forbids these, and translation tools write them all the same.
_CONTROL = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]"
    r"|&#(?:x0{0,4}(?:[0-8bcefBCEF]|1[0-9a-fA-F])|0{0,4}(?:[0-8]|1[124-9]|2\d|3[01]));"
)
_NATIVE_CODE = frozenset({"bpt", "ept", "it", "ph", "ut"})  # TMX: the original's markup
# Such as %s, {0} or ${name}, but neither a tag of HTML nor a control word of RTF.
_PLACEHOLDER = re.compile(r"[^<\\]{0,3}?(?:[%$][^\s<\\]|\{[^<\\]+\})[^<\\]*")
_LONGEST_PLACEHOLDER = 100


def read_tmx(source: Source, reading: Reading) -> Rows:
    """Yield a row for each translation unit, with its placeholders and without its formatting."""

    def code_text(code: Element) -> str | None:
        if code.tag not in _NATIVE_CODE:
            return None
        kept = reading.version >= versions.LOCALISATION and code.tag in ("ph", "ut")
        return stand_in(code.text or "", code.get("type") == "lb", kept)

    for unit in elements(source, reading, "tmx", "tu"):
        texts = (
            (variant.get("xml:lang") or variant.get("lang", ""), text_of(segment, code_text))
            for variant in unit.findall("tuv")
            for segment in variant.findall("seg")
        )
        yield reading.row(texts, source)


def read_wmt(source: Source, reading: Reading) -> Rows:
    """Yield a row for each segment id of each document, with its source and its references.

    Systems' outputs (`hyp`) are not references. The documents of test suites are left out, as they
    are in the official scores.
    """
    for document in elements(source, reading, "dataset", "doc"):
        if "testsuite" in document.attrib and reading.version > versions.FIRST:
            reading.note(f"{source}: its test suites are left out, as sacreBLEU leaves them out.")
            continue
        segments: dict[str, list[tuple[str, str]]] = {}
        for side in (*document.findall("src"), *document.findall("ref")):
            for key, text in _segments(side, f"{source}, document {document.get('id')}"):
                segments.setdefault(key, []).append((side.get("lang", ""), text))
        for texts in segments.values():
            yield reading.row(texts, source)


def _segments(side: Element, where: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for number, segment in enumerate(side.iter("seg"), 1):
        if (key := segment.get("id", str(number)).strip()) in seen:
            raise RaymtError(f"{where} has the segment id {key[:40]} twice. Renumber its segments.")
        seen.add(key)
        yield key, text_of(segment)


def markup_text(source: Source, encoding: str, version: int) -> Iterator[str]:
    """Decode an XML or SGML file, in the encoding that it declares unless the user named one."""
    blocks = source.blocks()
    first = next(blocks, b"")
    encoding = versions.encoding_used(source, declared_encoding(first, encoding), version)
    return decoded(chain([first], blocks), str(source), encoding)


def declared_encoding(head: bytes, named: str, declaration: re.Pattern[bytes] = _DECLARED) -> str:
    """Return the encoding that a file's first bytes declare, unless the user named one."""
    if named == "utf-8" and (declared := declaration.match(head)):
        with suppress(LookupError):
            name = codecs.lookup(declared[1].decode()).name
            return named if name.startswith("utf") else name
    return named


def elements(
    source: Source,
    reading: Reading,
    root: str,
    *wanted: str,
    around: dict[str, Mapping[str, str]] | None = None,
) -> Iterator[Element]:
    """Yield each complete element with a `wanted` name, from a file whose root must be `root`.

    Everything outside those elements is dropped as it is parsed, so memory does not grow. While an
    element is being used, `around` has the attributes of its ancestors, by their names.
    """
    collector = _Collector(source, root, wanted, {} if around is None else around)
    held, begun = "", False
    for text in markup_text(source, reading.corpus.encoding_of(None), reading.version):
        text = held + text if begun else text.lstrip("\ufeff \t\r\n")
        begun = begun or bool(text)
        cut = text.find("&", -12)  # a character reference may go on in the next block
        text, held = (text, "") if cut < 0 else (text[:cut], text[cut:])
        yield from collector.feed(text, last=False)
    yield from collector.feed(held, last=True)


def text_of(element: Element, code_text: Callable[[Element], str | None] = lambda _: None) -> str:
    """Return all the text inside an element. `code_text` may give other text for a child."""
    inner = (
        (text_of(child, code_text) if (own := code_text(child)) is None else own)
        + (child.tail or "")
        for child in element
    )
    return (element.text or "") + "".join(inner)


def stand_in(native: str, breaks_line: bool, keep_placeholder: bool = True) -> str:
    """Return the text for a piece of the original document's code, in a TMX or XLIFF segment.

    A placeholder stays. A line break becomes a space, and any other formatting is dropped.
    """
    if keep_placeholder and len(native) <= _LONGEST_PLACEHOLDER and _PLACEHOLDER.fullmatch(native):
        return native
    return " " * (breaks_line or bool(re.match(r"<br\b|\\n", native, re.IGNORECASE)))


class SafeParser:
    """An expat parser that refuses entities, deep nesting and the wrong root element.

    A subclass is told of each start tag, end tag and run of text. Names come in lower case, with
    no namespace prefix.
    """

    def __init__(self, name: str, root: str) -> None:
        self._name, self._root = name, root
        self.depth = 0  # the number of open elements
        self.expat = parser = expat.ParserCreate("utf-8")
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler, parser.SkippedEntityHandler = self.data, self._entity
        parser.EntityDeclHandler = parser.AttlistDeclHandler = self._declaration

    def start(self, name: str, attributes: dict[str, str]) -> None:
        raise NotImplementedError

    def end(self, name: str) -> None:
        raise NotImplementedError

    def data(self, text: str) -> None:
        raise NotImplementedError

    def parse(self, text: str | bytes, last: bool) -> None:
        try:
            self.expat.Parse(text, last)
        except (expat.ExpatError, UnicodeError) as error:
            cure = (
                "It may be cut short."
                if last
                else "Look there for a bare & or <, or a second file joined on."
            )
            raise RaymtError(f"{self._name} is not valid XML ({error}). {cure}") from None

    @property
    def where(self) -> str:
        return f"{self._name}, line {self.expat.CurrentLineNumber}"

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(":")[2].lower()
        if not self.depth and name != self._root:
            raise RaymtError(
                f"{self._name} starts with <{name[:40]}> and not <{self._root}>. Check the "
                "`format` (or --format), or convert the file."
            )
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise RaymtError(f"{self.where} is nested over {MAX_DEPTH} deep. Look for open tags.")
        self.start(name, attributes)

    def _end(self, name: str) -> None:
        self.end(name.rpartition(":")[2].lower())
        self.depth -= 1

    def _entity(self, name: str, _is_parameter: bool) -> None:
        """Read an entity as HTML defines it, since the external DTD is never loaded."""
        if f"{name};" not in html5:
            raise RaymtError(f"{self.where} has the unknown entity &{name[:40]};. Write it out.")
        self.data(html5[f"{name};"])

    def _declaration(self, *_: object) -> None:
        raise RaymtError(
            f"{self.where} declares an entity or a default of its own, which raymt never expands. "
            "Remove the declarations from the DOCTYPE, and write their text out."
        )


class _Collector(SafeParser):
    """Builds a tree for each wanted element, and for nothing else."""

    def __init__(
        self,
        source: Source,
        root: str,
        wanted: tuple[str, ...],
        around: dict[str, Mapping[str, str]],
    ) -> None:
        super().__init__(str(source), root)
        self.expat.buffer_text = True
        self._wanted, self._around = wanted, around
        self._unsettled = 0  # characters fed since the last start tag outside a wanted element
        self._ancestors: list[tuple[str, Mapping[str, str]]] = []
        self._builder: TreeBuilder | None = None
        self._done: list[tuple[Element, dict[str, Mapping[str, str]]]] = []

    def feed(self, text: str, last: bool) -> Iterator[Element]:
        """Parse the next block of text, and yield the elements that it completes."""
        self._unsettled += len(text)
        self.parse(_CONTROL.sub(" ", text), last)
        if self._unsettled > 2 * MAX_LINE:
            raise too_long(self.where)
        done, self._done = self._done, []
        for element, ancestors in done:
            self._around.clear()
            self._around.update(ancestors)
            yield element

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if self._builder is None:
            self._unsettled = 0
            if name in self._wanted:
                self._builder = TreeBuilder()
            else:
                self._ancestors.append((name, attributes))
        if self._builder:
            self._builder.start(name, attributes)

    def end(self, name: str) -> None:
        if not self._builder:
            self._ancestors.pop()
            return
        element = self._builder.end(name)
        if self.depth == len(self._ancestors) + 1:
            self._done.append((element, dict(self._ancestors)))
            self._builder = None

    def data(self, text: str) -> None:
        if self._builder:
            self._builder.data(text)
