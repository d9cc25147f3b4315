"""Read natural language inference data, in the layouts of MultiNLI, SNLI, XNLI and SICK."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from raymt.config.schema import Corpus
from raymt.data.encoding_check import reject_utf8
from raymt.data.readers.base import Reading
from raymt.data.readers.formats import detect_format
from raymt.data.readers.language_codes import is_language, match
from raymt.data.readers.locating import find_files, find_sides
from raymt.data.readers.records import by_language, json_objects, parquet_objects
from raymt.data.readers.table import table_records
from raymt.data.source import Source
from raymt.data.text import SURROGATE, clean, raw_lines
from raymt.errors import RaymtError

log = logging.getLogger(__name__)

LABELS = ("entailment", "neutral", "contradiction")  # numbered as Hugging Face numbers them

_SPELLINGS = {
    **{name: number for number, name in enumerate(LABELS)},
    **{spelling: n for n in range(3) for spelling in (f"{n}", f"{n}.0")},
    "contradictory": 2,
}
_UNLABELLED = ("-", "-1", "-1.0", "hidden")
_SENTENCES = {"premise": ("hypothesis", "hypo"), "sentence1": ("sentence2",)}
_LABEL_FIELDS = ("gold_label", "label", "entailment_label", "entailment_judgment")
_SPLIT_FIELDS = ("split", "semeval_set")
_LANGUAGE_FIELDS = ("language", "lang", "language code", "language_code", "lang_code")
_IN_A_HEADER = (*_SENTENCES, *_LABEL_FIELDS, "sentence_a")
_HEADER_WITHIN = 30  # rows
_CURE = (
    "It needs the fields sentence1, sentence2 and gold_label (MultiNLI, SNLI and XNLI), or "
    "premise, hypothesis and label."
)

Record = dict[str, Any]


class Example(NamedTuple):
    premise: str
    hypothesis: str
    label: int


def read_nli(
    path: str,
    role: Literal["train", "test"],
    default: str,
    languages: Sequence[str],
    encoding: str = "utf-8",
) -> dict[str, list[Example]]:
    """Return the labelled examples in each of `languages` that the files have.

    An example's language is the one that its row names, or else the one in its file's name, or else
    `default`. If a file names each row's split, only the rows of `role` are read.
    """
    pattern = os.path.expanduser(path)
    if "{lang}" in pattern:
        files = list(find_sides(pattern, Corpus(path), languages, 1).items())
    else:
        files = [
            (_named_in(source, languages) or default, source) for source in find_files(pattern)
        ]
    found: dict[str, list[Example]] = {}
    for language, source in files:
        blank = 0
        for where, record in _records(source, encoding):
            split = _field(record, _SPLIT_FIELDS, role, where).lower()
            given = _label(record, where) if split.startswith(role) or not split else "-"
            for code, premise, hypothesis in _sentences(record, language, where):
                if given in _SPELLINGS and all((split, code, premise, hypothesis)):
                    example = Example(premise, hypothesis, _SPELLINGS[given])
                    found.setdefault(code, []).append(example)
                elif given not in _UNLABELLED:
                    blank += 1
        if blank:
            log.warning("%s: %s pair(s) with an empty cell are left out.", source, f"{blank:,}")
    if not found:
        raise RaymtError(
            f"{path} has no labelled pair of sentences to {role} on. Check its labels, and its "
            "`split` column if it has one."
        )
    if not (own := match(list(found), languages, {})):
        raise RaymtError(
            f"{path} is in {', '.join(code[:20] for code in list(found)[:20])}, and the probe "
            f"needs {' or '.join(languages)}. Give another file, or another --language."
        )
    read = {label for labels in own.values() for label in labels}
    if strange := [label for label in found if label not in read and not is_language(label)]:
        log.warning(
            "%s names the unknown language '%s'. Its rows are left out.", path, strange[0][:40]
        )
    return {code: [e for label in labels for e in found[label]] for code, labels in own.items()}


def _named_in(source: Source, languages: Sequence[str]) -> str | None:
    """Return the one language that a file's name contains, as in test.de.tsv, or else None."""
    found = [c for c in languages if re.search(f"(^|[._-]){c}($|[._-])", source.name)]
    named = [code for code in found if not any(code in other for other in set(found) - {code})]
    return named[0] if len(named) == 1 else None


def _records(source: Source, encoding: str) -> Iterator[tuple[str, Record]]:
    """Yield each record's place, for messages, and its fields with their names in lower case."""
    kind = detect_format(source, Corpus(str(source)), one_language=False)
    if kind == "xlsx":
        raise RaymtError(f"{source} is a spreadsheet. Save it as CSV in UTF-8, and give that.")
    if kind not in ("jsonl", "parquet"):
        yield from _rows(source, encoding)
        return
    if kind == "jsonl":
        reject_utf8(source, encoding)
    objects = json_objects(source, encoding) if kind == "jsonl" else parquet_objects(source, list)
    for number, record in objects:
        where = f"{source}, {'line' if kind == 'jsonl' else 'row'} {number}"
        if not isinstance(record, dict):
            raise RaymtError(f"{where} is not a JSON object. {_CURE}")
        yield where, {name.strip().lower(): value for name, value in record.items()}


def _rows(source: Source, encoding: str) -> Iterator[tuple[str, Record]]:
    """Yield the records of a TSV or CSV file, as `_records` does."""
    start = islice(raw_lines(source, encoding), _HEADER_WITHIN)
    tabs = source.suffix != "csv" and any("\t" in line for line in start)
    reading = Reading(Corpus(str(source), encoding=encoding), _IN_A_HEADER)
    records = table_records(source, reading, "\t" if tabs else None)
    names = (
        [clean(cell).lower() for cell in cells] for _, cells in islice(records, _HEADER_WITHIN)
    )
    header = next((row for row in names if {*row} & {*_LABEL_FIELDS} and any(row[2:])), None)
    if header is None:
        raise RaymtError(f"{source} has no header that raymt knows. {_CURE}")
    while not header[-1]:
        header.pop()
    for line, cells in records:
        texts = [clean(cell) for cell in cells]
        if not any(texts) or [text.lower() for text in texts[: len(header)]] == header:
            continue
        if any(texts[len(header) :]) or len(cells) < len(header):
            reading.leave_out(source, line)
        else:
            yield f"{source}, line {line}", dict(zip(header, texts, strict=False))
    for note in reading.notes:
        log.warning("%s", note)


def _label(record: Record, where: str) -> str:
    if not record.keys() & {*_LABEL_FIELDS}:
        raise RaymtError(f"{where} has no label. {_CURE}")
    given = _field(record, _LABEL_FIELDS, "", where).lower()
    if given and given not in _SPELLINGS and given not in _UNLABELLED:
        raise RaymtError(
            f"{where} has the label '{given[:40]}'. Use {', '.join(LABELS)}, or 0, 1 and 2 in that "
            "order, and - for none."
        )
    return given


def _sentences(record: Record, default: str, where: str) -> list[tuple[str, str, str]]:
    """Return a record's (language, premise, hypothesis), for each language that it has."""
    language = _field(record, _LANGUAGE_FIELDS, default, where)
    layouts = [(first, second) for first in _SENTENCES for second in _SENTENCES[first]]
    layouts += [(name, name[:-1] + "b") for name in record if re.fullmatch(".+_a", name)]
    found = []
    for first, second in layouts:
        if first in record and second in record:
            code = first[:-2] if first.endswith("_a") and first != "sentence_a" else language
            premises, hypotheses = (
                dict(by_language(record[name]) or [(code, record[name])])
                for name in (first, second)
            )
            found += [
                (own, _text(premise, where), _text(hypotheses.get(own), where))
                for own, premise in premises.items()
            ]
    if not found:
        raise RaymtError(f"{where} has no pair of sentences. {_CURE}")
    return found


def _field(record: Record, names: Sequence[str], default: str, where: str) -> str:
    """Return the text of the first of these fields that the record has, or else `default`."""
    return _text(next((record[name] for name in names if name in record), default), where)


def _text(value: Any, where: str) -> str:
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if not isinstance(value, str | int | float) or SURROGATE.search(str(value)):
        raise RaymtError(f"{where} has a field that is not text. Mend or remove it.")
    return clean(str(value))
