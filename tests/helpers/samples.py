"""Write the same English and German rows in each corpus format, and read small files back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import zipfile
from xml.sax.saxutils import escape

from compression import zstd

import raymt
from raymt.config.schema import Corpus
from raymt.data.corpus import CorpusReader

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
ROWS = [
    {"en": 'He said "no", twice; loudly.', "de": "Er sagte zweimal laut „nein“."},
    {"en": "Salt & pepper <3", "de": "Salz & Pfeffer <3"},
    {"en": "A red door", "de": "Eine rote Tür"},
]
DOOR = [{"en": "Red door", "de": "Rote Tür"}, {"en": "Yes, sir", "de": "Ja; gern"}]
CODES = ("en", "de")


def _lines(rows, code):
    return "".join(f"{row[code]}\n" for row in rows)


def _tags(rows, code):
    return f'<doc docid="1">\n<url>a</url>\n<talkid>1</talkid>\n{_lines(rows, code)}</doc>\n'


def _segments(rows, code):
    return "".join(f'<seg id="{n}">{escape(row[code])}</seg>\n' for n, row in enumerate(rows, 1))


def _sgml(rows, code):
    return f'<refset>\n<doc sysid="a" docid="d"><p>\n{_segments(rows, code)}</p></doc>\n</refset>\n'


def _tsv(rows):
    return "en\tde\n" + "".join(f"{row['en']}\t{row['de']}\n" for row in rows)


def _csv(rows):
    csv.writer(text := io.StringIO()).writerows([CODES, *([row[c] for c in CODES] for row in rows)])
    return text.getvalue()


def _jsonl(rows):
    return "".join(
        json.dumps({"translation": row} if n % 2 else row) + "\n" for n, row in enumerate(rows)
    )


def _parquet(rows):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table({"translation": rows}), content := io.BytesIO())
    return content.getvalue()


def _tmx(rows):
    units = (
        "".join(
            f'<tuv xml:lang="{c}"><seg>{escape(text)}<ph>x</ph></seg></tuv>'
            for c, text in row.items()
        )
        for row in rows
    )
    body = "".join(f"<tu>{unit}</tu>\n" for unit in units)
    prologue = '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    return f"{prologue}\n<tmx><body>\n{body}</body></tmx>\n"


def _wmt(rows):
    sides = (
        f'<src lang="en">{_segments(rows, "en")}</src><ref lang="de">{_segments(rows, "de")}</ref>'
    )
    return f'<dataset id="s"><collection><doc id="d">{sides}</doc></collection></dataset>'


def _po(rows):
    quoted = ([json.dumps(row[code], ensure_ascii=False) for code in CODES] for row in rows)
    entries = "".join(f"\nmsgid {source}\nmsgstr {target}\n" for source, target in quoted)
    return f'msgid ""\nmsgstr "Language: de\\n"\n{entries}'


def mo(messages, order="<"):
    """Compile (key, translation) pairs of bytes into a MO file."""
    strings = [key for key, _ in messages] + [text for _, text in messages]
    content = struct.pack(
        f"{order}7I", 0x950412DE, 0, len(messages), 28, 28 + 4 * len(strings), 0, 0
    )
    offset = 28 + 8 * len(strings)
    for string in strings:
        content += struct.pack(f"{order}2I", len(string), offset)
        offset += len(string) + 1
    return content + b"".join(string + b"\0" for string in strings)


def _mo(rows):
    return mo([(b"", b"Language: de\n"), *([row[c].encode() for c in CODES] for row in rows)])


def _xliff(rows):
    units = "".join(
        f'<trans-unit id="{n}"><source>{escape(row["en"])}</source>'
        f"<target>{escape(row['de'])}</target></trans-unit>\n"
        for n, row in enumerate(rows)
    )
    file = f'<file source-language="en" target-language="de"><body>\n{units}</body></file>'
    return f'<?xml version="1.0"?>\n<xliff version="1.2">{file}</xliff>\n'


def srt(*cues):
    """Write (start, end, text) cues, whose times are in seconds, as SRT."""

    def time(seconds):
        return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}".replace(".", ",")

    return "".join(
        f"{n}\n{time(start)} --> {time(end)}\n{text}\n\n"
        for n, (start, end, text) in enumerate(cues, 1)
    )


def _srt(rows, code):
    return srt(*((3 * n, 3 * n + 2, row[code]) for n, row in enumerate(rows)))


def xlsx(**sheets):
    """Write a workbook with these rows on each named sheet."""
    import openpyxl

    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def _xlsx(rows):
    return xlsx(pairs=[CODES, *([row[code] for code in CODES] for row in rows)])


def _zip(rows):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("README", "LICENSE", "Books.de-en.ids", "Books.de-en.xml"):
            archive.writestr(name, "no text")
        for code in CODES:
            archive.writestr(f"Books.de-en.{code}", _lines(rows, code))
    return content.getvalue()


FORMATS = {
    "lines": ("corpus.{lang}", _lines),
    "tags": ("train.tags.de-en.{lang}", _tags),
    "sgml": ("corpus.{lang}.sgm", _sgml),
    "tsv": ("corpus.tsv", _tsv),
    "csv": ("corpus.csv", _csv),
    "jsonl": ("corpus.jsonl", _jsonl),
    "parquet": ("corpus.parquet", _parquet),
    "tmx": ("corpus.tmx", _tmx),
    "wmt": ("corpus.xml", _wmt),
    "po": ("corpus.po", _po),
    "mo": ("corpus.mo", _mo),
    "xliff": ("corpus.xlf", _xliff),
    "srt": ("corpus.{lang}.srt", _srt),
    "xlsx": ("corpus.xlsx", _xlsx),
    "zip": ("de-en.txt.zip", _zip),
}


def write(name, folder, rows, packer=None):
    """Write the rows in the named format, compressed if asked, and return the corpus's path."""
    pattern, make = FORMATS[name]
    pattern = str(folder / pattern) + (f".{packer}" if packer else "")
    for code in CODES if "{lang}" in pattern else [None]:
        content = make(rows, code) if code else make(rows)
        content = content.encode() if isinstance(content, str) else content
        with open(pattern.replace("{lang}", code or ""), "wb") as file:
            file.write(PACKERS[packer](content) if packer else content)
    return pattern


def read(folder, name, content=None, languages="en,de", **options):
    """Read the corpus `name`, after writing `content`: its one file, or several by their names."""
    files = {name: content} if isinstance(content, str | bytes) else content or {}
    for file, text in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(text.encode() if isinstance(text, str) else text)
    return list(raymt.read_corpus({"path": str(folder / name), **options}, languages))


def all_texts(path):
    """Return every row with all its references, including rows that have only one language."""
    return list(CorpusReader(Corpus(str(path)), ["en", "de"]).rows())


def tmx(*units, start=""):
    variants = (
        "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items())
        for unit in units
    )
    return f"{start}<tmx><header/><body>{''.join(f'<tu>{v}</tu>' for v in variants)}</body></tmx>"


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()
