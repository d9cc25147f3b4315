"""Build the result of `raymt data check`: what each corpus holds, and what looks wrong.

The checks themselves are in `raymt.data.checks`. This runs them on every corpus of a config, and
words their findings. It needs no cluster.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from raymt.data import versions
from raymt.data.checks import alignment
from raymt.data.checks.statistics import CorpusStatistics
from raymt.data.checks.text import text_problems
from raymt.data.held_out import keys_of, sentence_key
from raymt.data.readers.base import Row, Rows
from raymt.data.shards import Pool
from raymt.data.sides import Sides
from raymt.data.token_store import TokenStore
from raymt.languages import Direction
from raymt.messages import with_progress
from raymt.planning.corpora import Corpora
from raymt.planning.run_config import RunConfig

log = logging.getLogger(__name__)

_HOLD_OUT = "data.hold_out"  # shown as the path of the rows that this setting takes
_SAMPLES = 3  # rows that are shown of each corpus
_POOR_COVERAGE = 2.0  # the percentage of byte-fallback pieces above which a text gets a warning
_ALL_PAIRS = 24  # with more languages in a corpus, each is counted with the next only

# For telling a corpus's languages apart by their character statistics.
_FEWEST_LINES = 10
_MOST_LINES = 300
_OPPOSITE = -0.3  # the cosine below which two corpora disagree on which side is which


@dataclass(frozen=True)
class _Checked:
    """One corpus that has been read, with the statistics that were gathered on the way."""

    role: str  # train, mono, valid or test
    path: str
    format: str
    statistics: CorpusStatistics
    number: int | None = None  # its place in `Corpora.sides`, if it is trained on
    rows: Sequence[Row] = ()  # all of them, if it is validation or test text
    malformed: int = 0  # rows that the reader skipped
    notes: Sequence[str] = ()  # the reader's warnings

    @property
    def unit(self) -> str:
        """Return the word that messages use for a position in this corpus."""
        return "line" if self.format == "lines" else "row"


def data_report(run: RunConfig, pool: Pool | None = None) -> dict[str, Any]:
    """Read every corpus as training would, and return its statistics, leaks and warnings."""
    corpora = Corpora(run, pool)
    held_out = list(_read_held_out(run, corpora))
    held_out_rows = [row for corpus in held_out for row in corpus.rows]
    training = list(_read_training(run, corpora, held_out_rows))
    everything = training + held_out

    reports = [_corpus_report(corpus, run, corpora) for corpus in everything]
    leaks = [leak for corpus in held_out for leak in _leaks(corpus, training)]
    warnings = [
        *(note for corpus in everything for note in (*corpus.notes, *_alignment_warnings(corpus))),
        *(warning for corpus in everything for warning in _text_warnings(corpus)),
        *_swapped_corpus_warnings(everything),
        *(warning for report in reports for warning in _content_warnings(report)),
        *(_leak_warning(leak, run.data_version >= versions.STRICT) for leak in leaks),
        *(corpora.cleaning.warnings() if corpora.cleaning else ()),
    ]
    cleaning = corpora.cleaning_report()
    return {"corpora": reports, "leaks": leaks, "cleaning": cleaning, "warnings": warnings}


def _read_held_out(run: RunConfig, corpora: Corpora) -> Iterator[_Checked]:
    """Read the validation and test sets into memory, those from data.hold_out included."""

    def statistics(rows: Sequence[Row]) -> CorpusStatistics:
        languages = [code for code in run.languages if any(code in row for row in rows)]
        return CorpusStatistics(lambda: iter(rows), languages, {})

    for role, rows in corpora.held_out.items():
        yield _Checked(role, _HOLD_OUT, "training text", statistics(rows), rows=rows)
    for role in ("valid", "test"):
        for reader in corpora.readers(role):
            reading = reader.reading()
            rows = list(reader.rows(reading))
            yield _Checked(
                role,
                reader.corpus.path,
                reader.format,
                statistics(rows),
                rows=rows,
                malformed=reading.malformed.total(),
                notes=reading.notes,
            )


def _read_training(run: RunConfig, corpora: Corpora, held_out: Sequence[Row]) -> Iterator[_Checked]:
    """Stream through data.train and data.mono, noting where held-out sentences occur."""
    watched = keys_of(held_out)
    for number, sides in enumerate(corpora.sides):
        log.info("Checking %s", sides.corpus.path)

        def read(sides: Sides = sides) -> Rows:
            with_overlap = replace(sides, hidden=corpora.held_out_keys)  # so that leaks are found
            return with_progress(with_overlap.rows(), "Checked %s rows")

        role = "train" if number < len(run.config.data.train) else "mono"
        statistics = CorpusStatistics(read, list(sides.files), watched)
        yield _Checked(
            role,
            sides.corpus.path,
            sides.format,
            statistics,
            number=number,
            malformed=sides.malformed,
            notes=sides.notes,
        )


def _corpus_report(corpus: _Checked, run: RunConfig, corpora: Corpora) -> dict[str, Any]:
    """Return a corpus's entry in the result: its counts by pair and by language, and samples."""
    statistics = corpus.statistics
    few = len(statistics.languages) <= _ALL_PAIRS
    pairs = combinations(statistics.languages, 2) if few else statistics.compared
    return {
        "role": corpus.role,
        "path": corpus.path,
        "format": corpus.format,
        "rows": statistics.rows + corpus.malformed,
        "pairs": [
            _pair_report(corpus, pair, corpora)
            for pair in (() if corpus.role == "mono" else pairs)
            if corpus.path != _HOLD_OUT or statistics.whole(pair).any()
        ],
        "languages": {
            code: _language_report(corpus, code, run, corpora) for code in statistics.languages
        },
        "samples": [  # rows with a translation come first
            {code: texts[0] for code, texts in row.items()}
            for row in sorted(statistics.sample, key=lambda row: len(row) < 2)[:_SAMPLES]
        ],
    }


def _pair_report(corpus: _Checked, pair: Direction, corpora: Corpora) -> dict[str, Any]:
    """Count the sentence pairs of two languages that are kept, dropped and duplicated."""
    if corpus.number is None:
        kept = int(corpus.statistics.whole(pair).sum())
        dropped = {"blank": 0 if corpus.path == _HOLD_OUT else corpus.statistics.rows - kept}
    else:
        part = corpora.part(corpus.number, pair)
        kept, dropped = part.size, part.dropped
    dropped = dropped | {"malformed": corpus.malformed}
    dropped = {reason: count for reason, count in dropped.items() if count}
    return {
        "languages": list(pair),
        "read": kept + sum(dropped.values()),
        "kept": kept,
        "dropped": dropped,
        "duplicates": corpus.statistics.duplicates(pair),
        "identical": corpus.statistics.identical(pair),
    }


def _language_report(
    corpus: _Checked, code: str, run: RunConfig, corpora: Corpora
) -> dict[str, Any]:
    """Return one language's sentence lengths, and how well its vocabulary covers the text.

    Coverage is measured on the corpus's sample. So are the lengths of held-out text, while those of
    training text come from its whole token store.
    """
    name, lines = corpora.architecture.vocabulary(code), corpus.statistics.lines(code)
    vocabulary = corpora.vocabulary(name)
    encoded = vocabulary.encode(lines)
    lengths = np.array(list(map(len, encoded)), np.int64)
    unknown = {*vocabulary.byte_ids, vocabulary.special_ids.unk_id}
    byte_pieces = sum(i in unknown for ids in encoded for i in ids)
    pieces = max(1, int(lengths.sum()))
    if corpus.number is not None:
        store = TokenStore(corpora.store(corpus.number, code))
        lengths = store.lengths(0, store.rows)
    lengths = lengths[lengths > 0] if lengths.any() else np.zeros(1, np.int64)
    percentiles = {"median": 50, "p99": 99, "most": 100}
    inherited = run.base is not None and name in run.base.manifest.vocabularies
    return {
        "lines": int(np.count_nonzero(corpus.statistics.lengths[code])),
        "pieces": {key: int(np.percentile(lengths, q)) for key, q in percentiles.items()},
        "pieces_per_word": round(pieces / max(1, sum(len(line.split()) for line in lines)), 2),
        "byte_pieces": round(100 * byte_pieces / pieces, 2),
        "vocabulary": "base" if inherited else "new",
    }


def _leaks(held_out: _Checked, training: Sequence[_Checked]) -> Iterator[dict[str, Any]]:
    """Count, for each language, the held-out sentences that occur in the training data."""
    for code in held_out.statistics.languages:
        rows = [row[code] for row in held_out.rows if code in row]
        found = [hit for texts in rows if (hit := _find_in_training(texts, code, training))]
        if found:
            example, location = found[0]
            yield {
                "role": held_out.role,
                "path": held_out.path,
                "language": code,
                "lines": len(rows),
                "count": len(found),
                "example": example,
                "found_in": location,
            }


def _find_in_training(
    texts: Sequence[str], code: str, training: Sequence[_Checked]
) -> tuple[str, str] | None:
    """Return the first of a row's references that a training corpus has, and where it has it."""
    for text in texts:
        key = sentence_key(text)
        for corpus in training:
            row = corpus.statistics.seen.get(code, {}).get(key)
            if row is not None:
                return text, f"{corpus.path}, {corpus.unit} {row + 1}"
    return None


def _leak_warning(leak: dict[str, Any], is_dropped: bool) -> str:
    return (
        f"{leak['count']:,} of the {leak['lines']:,} {leak['language']} {leak['role']} sentences "
        f"in {leak['path']} are also in the training data, such as '{leak['example'][:80]}' "
        f"({leak['found_in']}).{' Training drops them.' if is_dropped else ''}"
    )


def _text_warnings(corpus: _Checked) -> Iterator[str]:
    """Warn of faults in the text itself, such as a wrong encoding."""
    if corpus.path == _HOLD_OUT:  # its rows come from corpora that have their own warnings
        return
    for code in corpus.statistics.languages:
        for problem in text_problems(corpus.statistics.lines(code), code):
            yield f"{corpus.path}: the {code} text {problem}"


def _alignment_warnings(corpus: _Checked) -> Iterator[str]:
    """Warn of stretches in which two languages are swapped, or shifted by some rows."""
    if corpus.role == "mono":
        return
    for (a, b), (start, end) in corpus.statistics.swaps():
        stretch = f"from {corpus.unit} {start + 1} to {end + 1}"
        yield f"{corpus.path}: {a} and {b} look swapped {stretch}."
    for a, b in corpus.statistics.compared:
        lengths = corpus.statistics.lengths
        for (start, end), offset in alignment.shifted(lengths[a], lengths[b]):
            yield (
                f"{corpus.path}: {a} and {b} look shifted from about {corpus.unit} {start + 1} to "
                f"{end + 1}, where {b} comes {abs(offset)} {'later' if offset > 0 else 'earlier'}."
            )


def _swapped_corpus_warnings(corpora: Sequence[_Checked]) -> Iterator[str]:
    """Warn of a corpus whose two languages are swapped from start to end.

    That shows only against the other corpora: the difference between its two sides' character
    statistics points the opposite way to theirs.
    """
    profiles = [
        {
            code: alignment.profiles(lines[:_MOST_LINES]).mean(0)
            for code in corpus.statistics.languages
            if len(lines := corpus.statistics.lines(code)) >= _FEWEST_LINES
        }
        for corpus in corpora
    ]
    for corpus, own in zip(corpora, profiles, strict=True):
        others = [other for other in profiles if other is not own]
        for a, b in corpus.statistics.compared:
            others_a, others_b = ([o[code] for o in others if code in o] for code in (a, b))
            if a in own and b in own and others_a and others_b:
                here, elsewhere = own[a] - own[b], np.mean(others_a, 0) - np.mean(others_b, 0)
                if here @ elsewhere < _OPPOSITE * np.linalg.norm(here) * np.linalg.norm(elsewhere):
                    yield (
                        f"{corpus.path}: {a} and {b} look swapped, compared with the other corpora."
                    )


def _content_warnings(report: dict[str, Any]) -> Iterator[str]:
    """Warn of a corpus that is empty, mostly duplicates, or poorly covered by a vocabulary."""
    if not report["languages"]:
        yield f"{report['path']} is empty."
    for pair in report["pairs"]:
        for key, what in (("duplicates", "repeat another"), ("identical", "have two equal sides")):
            if pair[key] > pair["read"] / 2:
                yield f"{report['path']}: most {'-'.join(pair['languages'])} pairs {what}."
        if not pair["kept"]:
            yield f"{report['path']} has no usable {'-'.join(pair['languages'])} pair."
    for code, side in report["languages"].items():
        if side["byte_pieces"] > _POOR_COVERAGE:
            yield _coverage_warning(report, code, side)


def _coverage_warning(report: dict[str, Any], code: str, side: dict[str, Any]) -> str:
    whose, advice = "the", "Check its language and encoding."
    if side["vocabulary"] == "base":
        whose = "the base model's"
        advice = (
            f"Such text is long and slow to learn. Fine-tune with data.new_pieces.{code}=500, "
            f"or add the text as a new language, such as {code}-new."
        )
    elif report["role"] in ("valid", "test"):
        advice = "The training text lacks them. Check that both are in one language and script."
    return (
        f"{report['path']}: {whose} {code} vocabulary lacks characters of this text, so "
        f"{side['byte_pieces']:.0f}% of its pieces are bytes. {advice}"
    )
