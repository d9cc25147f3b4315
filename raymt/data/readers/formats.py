"""The table of corpus file formats, and the detection of a file's format.

The package's docstring lists the steps that add a format.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from raymt.config.schema import Corpus, Format
from raymt.data import versions
from raymt.data.readers import gettext, records, sgml, spreadsheet, subtitles, table, xliff, xml
from raymt.data.readers.base import Reading, Rows
from raymt.data.source import Source
from raymt.data.text import decoded
from raymt.errors import RaymtError

# What may come before an XML file's root: white space, declarations, comments and a DOCTYPE.
_PROLOGUE = r"(?:\s|<\?[^>]*+>|<!--.*?-->|<!DOCTYPE[^>\[]*+(?:\[.*?\]\s*)?>)*+"
_SPREADSHEETS = ("xls", "ods")  # which raymt does not read


@dataclass(frozen=True)
class FileFormat:
    """How to recognise one format, and how to read it."""

    # Reads a file that holds all the languages.
    read: Callable[[Source, Reading], Rows] | None = None
    # Reads a corpus with one file for each language, whose entries must be joined by id.
    read_sides: Callable[[Mapping[str, Source], Reading], Rows] | None = None
    # True if each language has a file of lines, which `aligned.py` reads without the others.
    aligned: bool = False
    suffixes: tuple[str, ...] = ()  # in lower case, with no dot and no compression suffix
    start: str | None = None  # a regular expression for the file's first characters
    # True if each file has a source language and one translation, so `{lang}` names the latter.
    bilingual: bool = False
    since: int = versions.FIRST  # the first data version that detects it


FORMATS: dict[Format, FileFormat] = {
    "lines": FileFormat(aligned=True),
    "tags": FileFormat(
        aligned=True,
        start=r"<doc [^>]*>\s*<url>|<url>[^\n]*</url>\s*<(?:keywords|speaker|talkid)>",
    ),
    "tsv": FileFormat(table.read_tsv, suffixes=("tsv", "tab")),
    "csv": FileFormat(table.read_csv, suffixes=("csv",)),
    "jsonl": FileFormat(records.read_jsonl, suffixes=("json", "jsonl", "ndjson")),
    "parquet": FileFormat(records.read_parquet, suffixes=("parquet",)),
    "tmx": FileFormat(xml.read_tmx, suffixes=("tmx",), start=_PROLOGUE + r"<tmx[\s>]"),
    "wmt": FileFormat(xml.read_wmt, start=_PROLOGUE + r"<dataset[\s>]"),
    "sgml": FileFormat(
        sgml.read_sgml,
        sgml.read_sgml_sides,
        suffixes=("sgm", "sgml"),
        start=_PROLOGUE + r"<(?:mteval|srcset|refset|tstset)[\s>]",
    ),
    "po": FileFormat(
        gettext.read_po,
        suffixes=("po", "pot"),
        start=r'(?:\s|#[^\n]*+)*+msg(?:id|ctxt) +"',
        bilingual=True,
        since=versions.LOCALISATION,
    ),
    "mo": FileFormat(
        gettext.read_mo,
        suffixes=("mo", "gmo"),
        start="|".join(magic.decode("latin-1") for magic in gettext.MO_MAGIC),
        bilingual=True,
        since=versions.LOCALISATION,
    ),
    "xliff": FileFormat(
        xliff.read_xliff,
        suffixes=("xlf", "xliff"),
        start=_PROLOGUE + r"<(?:\w+:)?xliff[\s>/]",
        bilingual=True,
        since=versions.LOCALISATION,
    ),
    "srt": FileFormat(
        subtitles.read_srt,
        subtitles.read_srt_sides,
        suffixes=("srt",),
        start=r"\s*+\d++\s++[\d:,.]++ *--> ",
        since=versions.LOCALISATION,
    ),
    "xlsx": FileFormat(spreadsheet.read_xlsx, suffixes=("xlsx",)),
}


def detect_format(
    source: Source, corpus: Corpus, one_language: bool, version: int = versions.NEWEST
) -> Format:
    """Return the corpus's own `format`, or else what the file's suffix or first characters show.

    `one_language` says that the file is expected to hold a single language. A file that shows no
    format is then plain lines, and otherwise a TSV table.
    """
    if corpus.format != "auto":
        return corpus.format
    if source.suffix in _SPREADSHEETS or source.path.suffix[1:] in _SPREADSHEETS:
        raise RaymtError(f"{source.path} is a spreadsheet. Save it as CSV in UTF-8, or as xlsx.")
    known = {name: kind for name, kind in FORMATS.items() if version >= kind.since}
    named = next((name for name, kind in known.items() if source.suffix in kind.suffixes), None)
    if named == "mo" and one_language and next(source.blocks(), b"")[:4] not in gettext.MO_MAGIC:
        named = None  # as in train.mo, which is Moldovan
    # A table's suffix settles less than the others do, since a table of one column is plain lines.
    if named and named != "tsv" and not (one_language and named == "csv"):
        return named
    first, head = next(source.blocks(), b"")[:4096], ""
    with suppress(RaymtError):  # the reader will report it, with the line number
        head = next(decoded([first], "", "latin-1")).lstrip("\ufeff")
    for name, kind in known.items():
        if kind.start and re.match(kind.start, head, re.IGNORECASE | re.DOTALL):
            return name
    if source.suffix == "xml":
        return "tmx"  # this reader's error names the root element that the file has
    if one_language:
        return "tags" if "train.tags." in source.name else "lines"
    if first.startswith(b"PAR1"):
        return "parquet"
    return "jsonl" if not named and re.match(r'[\s\[]*\{\s*"', head) else "tsv"
