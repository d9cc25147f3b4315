"""Read NIST's mteval layout: WMT's SGML and IWSLT's XML.

Published files have a bare & or < in their text, which an XML parser refuses and an HTML parser
takes for markup. So only the layout's own tags count, and whatever is inside a <seg> is text.
"""

import errno
import html
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from html.entities import html5
from itertools import groupby
from operator import itemgetter

from raymt.data.readers.base import Reading, Rows, too_long
from raymt.data.readers.language_codes import is_language, match
from raymt.data.readers.xml import markup_text
from raymt.data.source import Source, damaged
from raymt.data.text import MAX_LINE, one_line
from raymt.errors import RaymtError

_LONGEST_TAG = 2000
_TAG = re.compile(r"<(/?)(seg|doc|srcset|refset|tstset)((?:\s[^<>]{0,1900})?/?)>", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""\b(\w{1,20})\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s/]+))""")
_ESCAPE = re.compile(r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});")

Segment = tuple[str, str, str]  # its set's language, its key, and its text


def read_sgml(source: Source, reading: Reading) -> Rows:
    """Yield the rows of a single file that has both the source set and the reference sets."""
    segments = (
        (code, key, text)
        for label, key, text in _segments(source, reading)
        for code in [reading.find((label,)).get(label) or _only(reading)]
        if code
    )
    return _joined(segments, reading)


def read_sgml_sides(files: Mapping[str, Source], reading: Reading) -> Rows:
    """Yield the rows of a corpus with one file for each language."""

    def segments() -> Iterator[Segment]:
        for code, source in files.items():
            checked = ""
            for label, key, text in _segments(source, reading, code):
                if label != checked and is_language(label) and not match([label], [code], {}):
                    reading.note(f"{source} is read as {code}, but says that it is {label[:40]}.")
                checked = label
                yield code, key, text

    return _joined(segments(), reading)


def _only(reading: Reading) -> str | None:
    return None if reading.languages[1:] else reading.languages[0]


def _joined(segments: Iterator[Segment], reading: Reading) -> Rows:
    """Join the segments that have the same key into rows, in the order of their first appearance.

    The join is done in SQLite, on disk, since the files may differ in order and be of any size.
    """
    with _temporary_database() as store:
        store.execute("CREATE TABLE segment (language, key, text)")
        store.executemany("INSERT INTO segment VALUES (?, ?, ?)", segments)
        (languages,) = store.execute("SELECT count(DISTINCT language) FROM segment").fetchone()
        ordered = store.execute(
            "SELECT key, language, text, min(rowid) OVER (PARTITION BY key) AS place "
            "FROM segment ORDER BY place, rowid"
        )
        lonely: list[str] = []
        for key, group in groupby(ordered, itemgetter(0)):
            texts = [(code, reading.clean(text)) for _, code, text, _ in group]
            present = {code for code, _ in texts}
            if len(present) < languages and not lonely:
                lonely.append(key)
                reading.note(
                    f"{reading.corpus.path}: some segments are missing on one side, the first "
                    f"being {key}. They make no pair."
                )
            row = {code: [text for c, text in texts if c == code and text] for code, _ in texts}
            yield {code: own for code, own in row.items() if own}


@contextmanager
def _temporary_database() -> Iterator[sqlite3.Connection]:
    """Open a database that vanishes when closed, and report a full disk as an `OSError`."""
    try:
        with closing(sqlite3.connect("")) as store:
            yield store
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
            raise
        folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
        raise OSError(errno.ENOSPC, str(error), os.path.join(folder, "a temporary file")) from None


def _segments(source: Source, reading: Reading, code: str | None = None) -> Iterator[Segment]:
    """Yield a file's segments, except those of a system's output (`tstset`).

    A key recurs only for another reference: in another set, or under another sysid.
    """
    language, in_set, document, count = "", False, "", 0
    documents: Counter[tuple[str, str]] = Counter()
    ids: set[str] = set()
    opened: str | None = None
    by_a_system = False
    texts = markup_text(source, reading.corpus.encoding_of(code), reading.version)
    for before, closes, name, attributes in _tags(source, texts):
        if opened is not None:
            if not (closes and name == "seg"):
                raise RaymtError(f"{source}: {opened} has no </seg>. Add it.")
            if not by_a_system:
                yield language, opened, _text(before)
            opened = None
        elif name.endswith("set"):
            in_set, documents, by_a_system = not closes, Counter(), name == "tstset"
            language = attributes.get("srclang" if name == "srcset" else "trglang", "")
        elif name == "doc" and not closes:
            identity = attributes.get("sysid", ""), attributes.get("docid", "")
            documents[identity] += 1
            document, ids = identity[1] + "'" * min(documents[identity] - 1, 1000), set()
        elif name == "seg" and not closes:
            if (number := attributes.get("id", str(len(ids) + 1)).strip()) in ids:
                raise RaymtError(f"{source}: document {document} has two segments {number[:40]}.")
            ids.add(number)
            opened, count = f"segment {number} of document {document}", count + 1
    if opened or in_set:
        raise damaged(str(source), "a tag is never closed")
    if not count:
        raise RaymtError(f"{source} has no <seg>. Check the corpus's path and its `format`.")


def _tags(source: Source, texts: Iterator[str]) -> Iterator[tuple[str, bool, str, dict[str, str]]]:
    """Yield for each tag the text before it, whether it is an end tag, its name and attributes."""
    pending = ""
    for text in texts:
        start, resume = 0, max(0, len(pending) - _LONGEST_TAG)
        pending += text
        for tag in _TAG.finditer(pending, resume):
            name = tag[2].lower()
            attributes = {key.lower(): "".join(value) for key, *value in _ATTRIBUTE.findall(tag[3])}
            yield pending[start : tag.start()], bool(tag[1]), name, attributes
            if tag[3].endswith("/"):
                yield "", True, name, {}
            start = tag.end()
        pending = pending[start:]
        if len(pending) > MAX_LINE:
            raise too_long(source)


def _text(inside: str) -> str:
    inside = inside.strip()
    if inside.startswith("<![CDATA[") and inside.endswith("]]>"):
        return one_line(inside[9:-3])
    return one_line(_ESCAPE.sub(_unescaped, inside))


def _unescaped(escape: re.Match[str]) -> str:
    known = escape[0][1] == "#" or escape[0][1:] in html5
    return (html.unescape(escape[0]) or " ") if known else escape[0]
