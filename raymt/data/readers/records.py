"""Read JSON Lines and Parquet, whose records have a field for each language or a `translation`."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from raymt.data import versions
from raymt.data.readers.base import Reading, Row, Rows, too_long
from raymt.data.readers.columns import role_columns
from raymt.data.source import Source, damaged
from raymt.data.text import MAX_LINE, SURROGATE, decoded
from raymt.errors import RaymtError
from raymt.files import writing_to

_BETWEEN = re.compile(r"[\s,\ufeff\[\]]*")
_PARQUET_ROWS = 1024
_SAMPLE_SIZE = 200  # records from which the languages of `source` and `target` are identified
_SMALL_PARQUET = 1 << 25  # bytes

Renaming = Callable[[tuple[str, ...]], dict[str, str]]  # from fields' names to their languages


def read_jsonl(source: Source, reading: Reading) -> Rows:
    read_records = partial(json_objects, source, reading.encoding(source))
    roles = _role_fields(source, reading, read_records)
    for line, record in read_records():
        yield _row(record, reading, roles, f"{source}, line {line}")


def json_objects(source: Source, encoding: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level JSON value with its line number, without loading the whole file.

    Values may span lines or share them, and may have a list around them.
    """
    decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
    texts = decoded(source.blocks(), str(source), encoding)
    text, at, line, open_lists, ended = "", 0, 1, 0, False
    while True:
        gap = _BETWEEN.match(text, at)
        assert gap
        at, line = gap.end(), line + gap[0].count("\n")
        open_lists += gap[0].count("[") - gap[0].count("]")
        if ended and at == len(text):
            break
        try:
            record, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise RaymtError(f"{source}, line {line} is nested too deeply. Flatten it.") from None
        except json.JSONDecodeError as error:
            # It may only be unfinished. Twice as much is read, so that no text is parsed often.
            parts, wanted = [text[at:]], 2 * (len(text) - at) + 1
            if ended or wanted > 4 * MAX_LINE:
                if not ended and error.msg.startswith("Unterminated"):
                    raise too_long(f"{source}, line {line}") from None
                raise RaymtError(
                    f"{source}, line {line} is not valid JSON ({error.msg}). Mend or remove it."
                ) from None
            while sum(map(len, parts)) < wanted and not ended:
                more = next(texts, None)
                parts.append(more or "")
                ended = more is None
            text, at = "".join(parts), 0
            continue
        yield line, record
        at, line = end, line + text.count("\n", at, end)
    if open_lists:
        raise damaged(str(source), "its list does not end")


def read_parquet(source: Source, reading: Reading) -> Rows:
    roles = _role_fields(source, reading, partial(parquet_objects, source, list))

    def wanted(names: tuple[str, ...]) -> list[str]:
        own = [n for n in names if n in reading.find(names) or n.lower() == "translation"]
        return list(roles(names)) or own

    for number, record in parquet_objects(source, wanted):
        yield _row(record, reading, roles, f"{source}, row {number}")


def _role_fields(
    source: Source, reading: Reading, read_records: Callable[[], Iterator[tuple[int, Any]]]
) -> Renaming:
    """Return a function that gives the fields `source` and `target` their languages.

    It does so only if no record so far has named a language, and the corpus sets neither `columns`
    nor `codes`. `read_records` starts another pass over the file.
    """
    named = reading.version == versions.FIRST or bool(reading.corpus.columns | reading.corpus.codes)

    def read_sample(names: tuple[str, ...]) -> Iterator[list[str]]:
        for _, record in islice(read_records(), _SAMPLE_SIZE):
            fields = dict(_get_fields(record)) if isinstance(record, dict) else {}
            yield [str(fields.get(name) or "") for name in names]

    @lru_cache(64)
    def roles(names: tuple[str, ...]) -> dict[str, str]:
        nonlocal named
        if named := named or bool(reading.find(names)):
            return {}
        columns = role_columns(names, read_sample(names), source, reading)
        return {names[index]: code for code, index in columns.items()}

    return roles


def parquet_objects(
    source: Source, choose: Callable[[tuple[str, ...]], list[str]]
) -> Iterator[tuple[int, Any]]:
    """Yield each Parquet record with its row number. `choose` picks the columns to read."""
    import pyarrow
    from pyarrow import parquet

    with _seekable(source) as file:
        try:
            # A buffer grows to the size that a page claims, which in a damaged one can be 2 GB.
            # Without one, each column of a row group is read whole.
            buffer = 1 << 20 if file.seek(0, os.SEEK_END) > _SMALL_PARQUET else 0
            table = parquet.ParquetFile(
                file, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
            wanted = choose(tuple(table.schema_arrow.names))
            batches = table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False)
            records = (record for batch in batches if wanted for record in batch.to_pylist())
            yield from enumerate(records, 1)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise damaged(str(source), str(error).strip()[:200]) from None


@contextmanager
def _seekable(source: Source) -> Iterator[IO[bytes]]:
    """Open a Parquet file for random access, since its index lies at its end.

    A compressed file or a zip member is first unpacked into a temporary file.
    """
    with source.open() as file:
        if source.member is None and file.peek(4).startswith(b"PAR1"):
            yield file
            return
    with writing_to(Path(tempfile.gettempdir(), source.name)), tempfile.TemporaryFile() as copy:
        copy.writelines(source.blocks())
        yield copy


def _get_fields(record: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return a record's fields, or only those of its `translation`: its `id` is not Indonesian."""
    nested = (by_language(value) for name, value in record.items() if name.lower() == "translation")
    return next(filter(None, nested), None) or list(record.items())


def _row(record: Any, reading: Reading, roles: Renaming, where: str) -> Row:
    if not isinstance(record, dict):
        raise RaymtError(f'{where} is not a JSON object, such as {{"en": "Hi", "de": "Hallo"}}.')
    fields = _get_fields(record)
    if renamed := roles(tuple(name for name, _ in fields)):
        fields = [(renamed[name], value) for name, value in fields if name in renamed]
    owners = reading.find(tuple(name for name, _ in fields))
    lists = [isinstance(value, list) and len(value) > 1 for name, value in fields if name in owners]
    if len(lists) > 1 and all(lists):
        raise RaymtError(
            f"{where} has a list for every language, which could be sentences, words or "
            "references. Write an object for each pair, with each sentence as one string."
        )
    texts = []
    for name, value in fields:
        if name not in owners:
            continue
        for text in value if isinstance(value, list) else [value]:
            if text is None or text != text:  # pandas writes NaN for an empty cell
                continue
            if isinstance(text, bool) or not isinstance(text, str | int | float):
                raise RaymtError(f"{where}: {name} is not text. Name the right `columns`.")
            if SURROGATE.search(str(text)):
                raise RaymtError(
                    f"{where}: {name} has an unpaired Unicode surrogate. Mend or remove it."
                )
            texts.append((name, str(text)))
    return reading.row(texts, where)


def by_language(value: Any) -> list[tuple[str, Any]] | None:
    """Return a field's (label, text) pairs, or None if it does not hold several languages.

    Hugging Face has two layouts: a mapping by language, or a list of languages beside one of texts.
    """
    if isinstance(value, dict) and value.keys() == {"language", "translation"}:
        codes, texts = value["language"], value["translation"]
        if isinstance(codes, list) and isinstance(texts, list) and len(codes) == len(texts):
            return list(zip(map(str, codes), texts, strict=True))
    if isinstance(value, list) and all(isinstance(item, tuple) for item in value):  # Arrow's map
        return [(str(code), text) for code, text in value]
    return list(value.items()) if isinstance(value, dict) else None
