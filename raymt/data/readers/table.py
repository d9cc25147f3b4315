"""Read TSV and CSV tables, both as programs write them and as spreadsheets save them."""

import csv
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from raymt.data import versions
from raymt.data.readers.base import Reading, Rows
from raymt.data.readers.columns import Record, find_columns, is_header
from raymt.data.source import Source
from raymt.data.text import MAX_LINE, raw_lines
from raymt.errors import RaymtError

_PROBE = 200  # the first lines, from which the separator, the header and the width are found
_MOST_LINES_IN_A_ROW = 20  # that one TSV row may span
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def read_tsv(source: Source, reading: Reading) -> Rows:
    return _read(source, reading, "\t")


def read_csv(source: Source, reading: Reading) -> Rows:
    return _read(source, reading, None)


def table_records(source: Source, reading: Reading, separator: str | None) -> Iterator[Record]:
    """Yield each row's line number and cells. If `separator` is None, it is detected."""
    lines = (
        line.removesuffix("\r").replace("\r", " ").lstrip("\ufeff")
        for line in raw_lines(source, reading.encoding(source))
    )
    probe = list(islice(lines, _PROBE))
    if probe and (declared := re.fullmatch(r'"?sep=(.)"?', probe[0])):
        probe[0], separator = "", declared[1] if declared[1] in _SEPARATORS else None
    if not any(map(reading.clean, probe)):
        raise RaymtError(f"{source} is empty, or starts with {_PROBE} blank lines. Check the file.")
    if separator == "\t" and any("\t" in line for line in probe):
        yield from _plain_records(lines, probe)
        return
    chosen = _separator(probe, source, reading, needs_header=separator == "\t")
    for line, cells in _quoted_records(chain(probe, lines), chosen, source):
        if reading.version >= versions.STRICT and (offsets := _find_merged_rows(cells, chosen)):
            for offset in offsets:
                reading.leave_out(source, line + offset)
        else:
            yield line, cells


def _find_merged_rows(cells: Sequence[str], separator: str) -> list[int]:
    """Return the line offsets of the rows that two stray quotes merged into `cells`, if they did.

    That is assumed if just one cell has line breaks, and each line has enough separators for a row.
    """
    if sum("\n" in cell for cell in cells) != 1:
        return []
    lines = enumerate(separator.join(cells).split("\n"))
    counts = {offset: line.count(separator) for offset, line in lines if line.strip()}
    is_merged = len(counts) > 1 and min(counts.values()) >= max(1, len(cells) - 1)
    return list(counts) if is_merged else []


def _read(source: Source, reading: Reading, separator: str | None) -> Rows:
    records = table_records(source, reading, separator)
    head = list(islice(records, _PROBE))
    columns = find_columns(head, source, reading)
    reading.headed.add(columns.header is not None)
    if len(reading.headed) > 1:
        raise RaymtError(
            f"Some files of {reading.corpus.path} have a header, and some have none. "
            "Add a header to every file."
        )
    # If the last column is not read, a stray separator may show only as one empty cell too many.
    usual = Counter(len(cells) for _, cells in head).most_common(1)[0][0]
    most = max(columns.width, usual) if columns.needed < columns.width else math.inf
    names = set(columns.header or ())
    for line, cells in chain(head[columns.start :], records):
        if cells == columns.header or not (width := _filled(cells)):
            continue  # files that were joined repeat the header
        if cells[0] in names and set(cells) == names:
            raise RaymtError(
                f"{source}, line {line} is the header in another order. Split the file there."
            )
        if width > columns.width or len(cells) > most or len(cells) < columns.needed:
            reading.leave_out(source, line)
        else:
            texts = ((code, reading.clean(cells[place])) for code, place in columns.places.items())
            yield {code: [text] for code, text in texts if text}


def _filled(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last one that has text."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _quotes_everything(probe: Sequence[str]) -> bool:
    cells = [cell for line in probe if "\t" in line for cell in line.split("\t") if cell]
    return len(cells) > 3 and all(map(_QUOTED.fullmatch, cells))


def _plain_records(lines: Iterator[str], probe: Sequence[str]) -> Iterator[Record]:
    """Split TSV lines into cells. A quote is text, unless a spreadsheet clearly added it."""
    all_quoted = _quotes_everything(probe)
    tabs = Counter(line.count("\t") for line in probe if "\t" in line).most_common(1)[0][0]
    ahead, number = deque(probe), 1
    while ahead:
        ahead.extend(islice(lines, max(0, _MOST_LINES_IN_A_ROW - len(ahead))))
        cells, used = ahead[0].split("\t"), 1
        if '"' in ahead[0]:
            if joined := _row_with_breaks(list(islice(ahead, _MOST_LINES_IN_A_ROW)), tabs):
                cells, used = joined
            else:
                cells = [_unquoted(cell, all_quoted) for cell in cells]
        yield number, cells
        for _ in range(used):
            ahead.popleft()
        ahead.extend(islice(lines, 0 if ahead else 1))
        number += used


def _unquoted(cell: str, all_quoted: bool) -> str:
    if (all_quoted or '""' in cell[1:-1]) and _QUOTED.fullmatch(cell):
        return cell[1:-1].replace('""', '"')
    return cell


def _row_with_breaks(lines: list[str], tabs: int) -> tuple[list[str], int] | None:
    """Parse a row with a quoted tab or line break, and return its cells and its number of lines.

    Return None unless the quotes give the row the right width, and its lines alone have not.
    """
    reader = csv.reader((f"{line}\n" for line in lines), delimiter="\t", strict=True)
    with suppress(csv.Error):
        cells, used = next(reader), reader.line_num
        if len(cells) == tabs + 1 and any(
            line.count("\t") != tabs for line in lines[:used] if line
        ):
            whole = sum(line.count("\t") == tabs for line in lines[:used])
            return (cells, used) if whole < 2 else None
    return None


def _quoted_records(lines: Iterable[str], separator: str, source: Source) -> Iterator[Record]:
    """Parse lines as strict CSV, and yield each row's line number and cells."""
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    ended = (f"{line}\n" for line in lines)
    reader, start = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise RaymtError(
            f"{source}, line {start} is not valid CSV ({error}). Close the quote, or double a "
            "quote inside a cell. Tab-separated text with no quoting needs `format: tsv`."
        ) from None


def _separator(probe: Sequence[str], source: Source, reading: Reading, needs_header: bool) -> str:
    """Return the separator that reveals a header, or else the one that gives the most even rows."""
    evenness, headed = {}, []
    for separator in _SEPARATORS:
        records: list[Record] = []
        with suppress(RaymtError):  # the probe may end inside a quoted cell
            for record in _quoted_records(probe, separator, source):
                records.append(record)
        wide = [record for record in records if len(record[1]) > 1]
        if any(is_header(cells, reading) for _, cells in wide):
            headed.append(separator)
        if widths := Counter(len(cells) for _, cells in wide if _filled(cells)):
            evenness[separator] = max(widths.values())
    if headed:
        return max(headed, key=lambda mark: evenness.get(mark, 0))
    if needs_header:
        raise RaymtError(
            f"{source} has no tabs and no header, and its path has no {{lang}}. For line-aligned "
            "files, put {lang} where the language's code stands, as in train.{lang}.gz. For a "
            "table, set the corpus's `format` (or --format) to csv."
        )
    best = [mark for mark, rows in evenness.items() if rows == max(evenness.values())]
    if len(best) > 1 and "\t" not in best:
        raise RaymtError(
            f"{source} could be separated by {' or '.join(map(repr, best))}. Add a header that "
            f"names the languages, or a first line such as sep={best[-1]}"
        )
    return best[-1] if best else ","
