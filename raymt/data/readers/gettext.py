"""Read gettext's message catalogues: PO files, through Babel, and compiled MO files."""

import codecs
import gettext
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from raymt.data import versions
from raymt.data.readers.base import Reading, Rows
from raymt.data.readers.language_codes import match
from raymt.data.source import Source, damaged
from raymt.data.text import decoded
from raymt.errors import RaymtError

MO_MAGIC = {b"\xde\x12\x04\x95": "<", b"\x95\x04\x12\xde": ">"}  # and the byte order that it shows
MOST_FORMS = 10  # of one plural message

_CHARSET = re.compile(rb'(?:^|\\n|")Content-Type:[^\n]{0,100}?charset=([\w.-]+)', re.I | re.M)
_LINE = re.compile(r'(msgctxt|msgid|msgid_plural|msgstr|msgstr\[\d\]|)\s*("(?:[^"\\]++|\\.)*+")')
_NUMERIC_ESCAPE = re.compile(r"\\(?:\\|(?P<octal>0?[0-3]?[0-7])(?![0-7])|x(?P<hex>[01][\da-fA-F]))")
# The keywords that may follow each one. An entry that is complete is followed by the next.
_NEXT_ENTRY = ("msgctxt", "msgid")
_FOLLOWERS = {
    "msgctxt": ("msgid",),
    "msgid": ("msgstr", "msgid_plural"),
    "msgid_plural": ("msgstr[0]",),
    "msgstr": _NEXT_ENTRY,
} | {f"msgstr[{n}]": (*_NEXT_ENTRY, f"msgstr[{n + 1}]") for n in range(MOST_FORMS)}


@dataclass(frozen=True)
class Entry:
    """One message of a catalogue. The entry whose only source is empty is the header."""

    sources: Sequence[str]  # msgid, and then msgid_plural if it has one
    targets: Sequence[str]  # msgstr, or the plural forms
    fuzzy: bool = False
    line: int = 0  # the index of the line of a PO file that has its msgid
    context: str | None = None

    @property
    def is_header(self) -> bool:
        return not self.sources[0] and self.context is None

    def target(self, form: int) -> str:
        return self.targets[form] if form < len(self.targets) else ""


def read_po(source: Source, reading: Reading) -> Rows:
    """Yield a row for each translated message that is neither fuzzy nor obsolete."""
    content = source.content()
    encoding = declared_charset(content, reading.corpus.encoding_of(None))
    encoding = versions.encoding_used(source, encoding, reading.version)
    text = "".join(decoded([content], str(source), encoding)).lstrip("\ufeff")
    return _rows(po_entries(re.split("\r\n?|\n", text), str(source)), source, reading)


def read_mo(source: Source, reading: Reading) -> Rows:
    """Yield a row for each message of a compiled catalogue."""
    return _rows(_mo_entries(source, reading.corpus.encoding_of(None)), source, reading)


def declared_charset(content: bytes, named: str) -> str:
    """Return the encoding that a catalogue's header declares, unless the user named one."""
    declared = _CHARSET.search(content) if named == "utf-8" else None
    return declared[1].decode() if declared and declared[1] != b"CHARSET" else named


def header_of(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the fields of a catalogue's header, by their names in lower case."""
    text = next((entry.targets[0] for entry in entries if entry.is_header), "")
    fields = (line.partition(":") for line in text.split("\n"))
    return {name.strip().lower(): value.strip() for name, _, value in fields}


def plural_rule(header: Mapping[str, str]) -> Callable[[int], int] | None:
    """Return the function from a count to its plural form, if the header has a usable one."""
    try:
        rule = gettext.c2py(header["plural-forms"].split("plural=")[1].partition(";")[0].strip())
        forms = [rule(count) for count in range(200)]
    except (LookupError, ValueError, ArithmeticError):
        return None
    return rule if all(0 <= form < MOST_FORMS for form in forms) else None


def po_entries(lines: Sequence[str], name: str) -> list[Entry]:
    """Parse the lines of a PO file into its entries, without the obsolete ones."""
    from babel.messages.pofile import PoFileError, PoFileParser

    entries = []

    # Babel's own catalogue merges entries, and refuses a header whose dates are spelt unusually.
    class Collector(SimpleNamespace):
        def __setitem__(self, _key: object, message: Any) -> None:
            plural = not isinstance(message.id, str)
            sources = message.id if plural else [message.id]
            targets = message.string if plural else [message.string]
            line = message.lineno - 1
            entries.append(Entry(sources, targets, message.fuzzy, line, message.context))

    catalogue: Any = Collector(num_plurals=MOST_FORMS)
    try:
        PoFileParser(catalogue, True, abort_invalid=True).parse(_checked(lines, name))
    except PoFileError as error:
        raise _invalid(name, error.lineno + 1, str(error).rpartition(" on ")[0]) from None
    return entries


def _checked(lines: Sequence[str], name: str) -> list[str]:
    """Return the lines in the form that Babel expects, and refuse those that it would misread.

    Obsolete entries become blank lines, and so do all comments but the flags of current entries.
    """
    checked = [""] * len(lines)
    expected: Sequence[str] = _NEXT_ENTRY
    flags: dict[int, str] = {}  # of the entry that comes next, by line
    in_string = False
    for place, line in enumerate(map(str.strip, lines)):
        if line.startswith("#"):
            in_string = False
            if line.startswith("#,"):
                flags[place] = line
            elif line.startswith("#~"):
                flags.clear()
        elif line:
            parts = _LINE.fullmatch(line)
            if not parts or not (parts[1] or in_string):
                raise _invalid(name, place + 1, "expected a keyword, and a string in double quotes")
            if parts[1]:
                if parts[1] not in expected:
                    raise _invalid(name, place + 1, f"expected {' or '.join(expected)}")
                expected, in_string = _FOLLOWERS[parts[1]], True
            checked[place] = f"{parts[1]} {_NUMERIC_ESCAPE.sub(_control_character, parts[2])}"
            while flags:
                above, flagged = flags.popitem()
                checked[above] = flagged
    if "msgctxt" not in expected:
        raise _invalid(name, len(lines), f"it is cut short before {expected[0]}")
    return checked


def _control_character(escape: re.Match[str]) -> str:
    if escape["octal"]:
        return chr(int(escape["octal"], 8))
    return chr(int(escape["hex"], 16)) if escape["hex"] else escape[0]


def _invalid(name: str, line: int, cause: str) -> RaymtError:
    return RaymtError(
        f"{name}, line {line} is not valid PO ({cause}). Mend that entry. `msgfmt --check` lists "
        "every such fault."
    )


def _mo_entries(source: Source, named: str) -> list[Entry]:
    """Read a MO file's two tables of strings.

    Python's gettext drops each msgid_plural, and Babel refuses dates that are spelt unusually.
    """
    content = source.content()
    if not (order := MO_MAGIC.get(content[:4])):
        raise RaymtError(f"{source} is not a compiled gettext catalogue. Check its `format`.")
    try:
        count, *tables = struct.unpack_from(f"{order}3I", content, 8)
        places = [
            [struct.unpack_from(f"{order}2I", content, table + 8 * n) for table in tables]
            for n in range(count)
        ]
    except struct.error:
        raise damaged(str(source), "its tables are incomplete") from None
    spans = [span for pair in places for span in pair]
    if sum(size for size, _ in spans) > len(content) or any(
        content[start + size : start + size + 1] != b"\0" for size, start in spans
    ):
        raise damaged(str(source), "its strings are not where its tables say")
    pairs = [[content[start : start + size] for size, start in pair] for pair in places]
    encoding = declared_charset(next((text for key, text in pairs if not key), b""), named)
    try:
        texts = [[codecs.decode(string, encoding).split("\0") for string in pair] for pair in pairs]
    except (LookupError, ValueError, TypeError):
        raise RaymtError(
            f"{source} is not valid {encoding}. Name its encoding in the corpus's `encoding` (or "
            "--encoding)."
        ) from None
    entries = []
    for (key, *plural), targets in texts:
        context, has_context, singular = key.rpartition("\x04")
        entries.append(
            Entry([singular, *plural], targets, context=context if has_context else None)
        )
    return entries


def _rows(entries: Sequence[Entry], source: Source, reading: Reading) -> Rows:
    """Yield the usable pairs. A plural message gives two: its forms for one and for several."""
    header = header_of(entries)
    labels, rule = _labels(header, source, reading), plural_rule(header) or (lambda n: int(n != 1))
    for entry in entries:
        if not (entry.is_header or entry.fuzzy):
            forms = (rule(1), rule(5)) if entry.sources[1:] else (0,)
            for text, form in zip(entry.sources, forms, strict=False):
                if text.strip() and entry.target(form).strip():
                    yield reading.row(zip(labels, (text, entry.target(form)), strict=True), source)


def _labels(header: Mapping[str, str], source: Source, reading: Reading) -> tuple[str, str]:
    """Return the names of the languages of msgid and msgstr.

    The corpus's `columns` win. Otherwise msgid is English, unless the header says otherwise.
    """
    told = {*reading.corpus.columns.values(), *reading.corpus.codes.values()}
    original = "msgid" if "msgid" in told else header.get("x-source-language") or "en"
    named = "msgstr" if "msgstr" in told else header.get("language", "").partition(".")[0]
    translation = named or target_label(original, source, reading)
    if not translation:
        raise RaymtError(
            f"{source} does not say which languages it has. Give them in the corpus's `columns` "
            f"(or --columns), as in {reading.languages[0]}=msgid,{reading.languages[-1]}=msgstr."
        )
    reading.find((original, translation))  # so that a message can name them
    return original, translation


def target_label(original: str, source: Source, reading: Reading) -> str | None:
    """Return the target language of a bilingual file that names only its source language.

    It is the last language that the file's path names, or else the only other one that is wanted.
    """
    spellings = reading.corpus.codes | reading.corpus.columns
    sources = match([original], reading.languages, spellings)
    others = [code for code in reading.languages if code not in sources]
    for word in reversed(re.split(r"[/\\.]", str(source))[-5:-1]):
        if match([word], others, spellings):
            return word
    return spellings.get(others[0], others[0]) if sources and len(others) == 1 else None
