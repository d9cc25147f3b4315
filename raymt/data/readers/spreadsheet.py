"""Read the sheets of an Excel workbook (xlsx) as tables, through openpyxl."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from raymt.data.readers.base import Reading, Rows
from raymt.data.readers.columns import MOST_COLUMNS, Record, find_columns, is_header
from raymt.data.source import MAX_WHOLE, Source
from raymt.errors import RaymtError

_PROBE = 200  # the first rows, in which the header is looked for
_MOST_ROWS = 1 << 20  # Excel's own limit
_MOST_UNPACKED = 10 * MAX_WHOLE  # bytes
_MOST_GROWTH = 200  # times its own size, for a workbook that unpacks to more than a few megabytes


def read_xlsx(source: Source, reading: Reading) -> Rows:
    """Yield the rows of each visible sheet that has a header, or else those of the first one."""
    sheets = []
    for sheet in _open(source).worksheets:
        records = _records(sheet, source)
        if sheet.sheet_state == "visible" and (head := list(islice(records, _PROBE))):
            width = max(len(cells) for _, cells in head)
            head = [(line, cells + [""] * (width - len(cells))) for line, cells in head]
            sheets.append((sheet.title, head, records))
    if not sheets:
        raise RaymtError(f"{source} has no visible sheet with text. Check the file.")
    headed = [one for one in sheets if any(is_header(cells, reading) for _, cells in one[1])]
    chosen = {title for title, _, _ in headed or sheets[:1]}
    for title, head, records in sheets:
        if title not in chosen:
            reading.note(f"{source}: the sheet {title} names no languages, so it is left out.")
            continue
        columns = find_columns(head, source, reading)
        for _, cells in chain(head[columns.start :], records):
            cells += [""] * (columns.width - len(cells))
            if cells != columns.header:
                texts = ((code, reading.clean(cells[n])) for code, n in columns.places.items())
                yield {code: [text] for code, text in texts if text}


def _open(source: Source) -> Any:
    """Open a workbook for streaming, after checking how much it unpacks to."""
    import openpyxl

    content = source.content(archive=True)
    with _parsing(source):
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if unpacked > min(_MOST_UNPACKED, _MOST_GROWTH * max(len(content), 20_000)):
            raise RaymtError(
                f"{source} unpacks to {unpacked:,} bytes, which is too much for a workbook of its "
                "size. Save it as CSV in UTF-8, and give that."
            )
        return openpyxl.load_workbook(
            io.BytesIO(content), read_only=True, data_only=True, keep_links=False
        )


def _records(sheet: Any, source: Source) -> Iterator[Record]:
    """Yield each row that has text. A formula gives its saved value, and an error is blank."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs declare the wrong ones
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with _parsing(source):
            block = list(islice(rows, _PROBE))
        if not block:
            return
        for line, row in block:
            if line > _MOST_ROWS or len(row) > MOST_COLUMNS:
                raise RaymtError(
                    f"{source} has a sheet of over {_MOST_ROWS:,} rows or {MOST_COLUMNS:,} "
                    "columns. Copy its text to a new workbook."
                )
            values = ("" if c.value is None or c.data_type == "e" else str(c.value) for c in row)
            cells = [unescape(value).encode(errors="ignore").decode() for value in values]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells


@contextmanager
def _parsing(source: Source) -> Iterator[None]:
    """Turn openpyxl's failures, which are of every type, into one error, and hide its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RaymtError:
        raise
    except Exception as error:
        raise RaymtError(
            f"{source} is not a workbook that can be read ({str(error)[:100]}). It may be cut "
            "short or have a password. Save it again as xlsx, or as CSV in UTF-8."
        ) from None
