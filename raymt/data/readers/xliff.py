"""Read XLIFF 1.2 and 2, the files that translation tools exchange."""

from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from raymt.data.readers.base import Reading, Rows
from raymt.data.readers.gettext import target_label
from raymt.data.readers.xml import elements, stand_in, text_of
from raymt.data.source import Source

_CODES = frozenset({"x", "bx", "ex", "ph", "bpt", "ept", "it", "sc", "ec"})


def read_xliff(source: Source, reading: Reading) -> Rows:
    """Yield a row for each translated unit or segment that does not await review."""
    around: dict[str, Mapping[str, str]] = {}
    for unit in elements(source, reading, "xliff", "trans-unit", "unit", around=around):
        facts = {**around["xliff"], **around.get("file", {})}
        if "no" in (unit.get("translate"), facts.get("translate")):
            continue
        for original, translation in _pairs(unit):
            first = facts.get("source-language") or facts.get("srcLang")
            first = first or original.get("xml:lang", "")
            second = facts.get("target-language") or facts.get("trgLang")
            second = second or translation.get("xml:lang") or target_label(first, source, reading)
            texts = [_text(side, unit) for side in (original, translation)]
            if all(map(str.strip, texts)):
                yield reading.row(zip((first, second or "target"), texts, strict=True), source)


def _pairs(unit: Element) -> Iterator[tuple[Element, Element]]:
    """Yield the source and target of each finished segment. Suggestions do not count."""
    for segment in unit.findall("segment") or [unit]:
        original, translation = segment.find("source"), segment.find("target")
        if original is None or translation is None:
            continue
        state = translation.get("state") or segment.get("state", "")
        unfinished = state in ("new", "initial") or "needs-" in state + segment.get("subState", "")
        if not unfinished or segment.get("approved") == "yes":
            yield original, translation


def _text(side: Element, unit: Element) -> str:
    """Return a source's or target's text, with its placeholders and without its formatting."""

    def code_text(code: Element) -> str | None:
        if code.tag not in _CODES:
            return None
        data = (one.text for one in unit.iter("data") if one.get("id") == code.get("dataRef"))
        shown = map(code.get, ("equiv-text", "equiv", "disp"))
        native = code.text or next(filter(None, (*data, *shown)), "")
        return stand_in(native, code.get("ctype") == "lb" or code.get("subType") == "xlf:lb")

    return text_of(side, code_text)
