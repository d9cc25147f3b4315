"""Validation and test sets: keep them in memory, and split them off the training corpora."""

import hashlib
import heapq
import json
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

from raymt.data.corpus import CorpusReader
from raymt.data.readers.base import Row
from raymt.errors import RaymtError, masked
from raymt.files import read_json
from raymt.languages import Direction

SentenceKeys = dict[str, frozenset[str]]  # values of `sentence_key`, by language
RowSelector = Callable[[list[Row]], list[Row]]

_MOST_HELD = 0.1  # the largest share of a corpus that one set may take
_CANDIDATES = 8  # for each row wanted, since some share a sentence with one already taken
_NOT_WORDS = re.compile(r"[\s!-/:-@\[-`{-~¡¿«»‐-‧、。「」『』！，：；？،؟।]+")


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """Return at most `most` of the items, taken at even intervals from the whole list."""
    count = min(len(items), max(0, most))
    return [items[i * len(items) // count] for i in range(count)]


def json_line(row: Row) -> str:
    """Return a row as a line of JSON with each language's first text, as `data cat` prints it."""
    return json.dumps({code: texts[0] for code, texts in row.items()}, ensure_ascii=False) + "\n"


def read_rows(path: Path) -> list[Row]:
    """Read a file of `json_line` rows. A missing file has none."""
    lines = path.read_bytes().splitlines() if path.is_file() else []
    try:
        return [{code: [text] for code, text in json.loads(line).items()} for line in lines]
    except (ValueError, AttributeError) as error:
        raise RaymtError(f"{path} is damaged ({error}). Restore it from a backup.") from None


def read_keys(path: Path) -> SentenceKeys:
    """Read a JSON file that lists sentence keys by language. A missing file has none."""
    try:
        stored = read_json(path) if path.is_file() else {}
        return {code: frozenset(keys) for code, keys in stored.items()}
    except (ValueError, AttributeError, TypeError) as error:
        raise RaymtError(f"{path} is damaged ({error}). Restore it from a backup.") from None


class HeldOut:
    """The rows of a validation or test set, from which any direction's pairs can be taken."""

    def __init__(
        self, rows: Iterable[Row], rows_by_path: Mapping[str, list[Row]] | None = None
    ) -> None:
        """`rows_by_path` has the same rows, grouped by the corpus that they come from."""
        self.rows = list(rows)
        self._rows_by_path = rows_by_path or {}
        self._having: dict[str, set[int]] = {}
        for number, row in enumerate(self.rows):
            for code in row:
                self._having.setdefault(code, set()).add(number)

    @classmethod
    def of(cls, readers: Iterable[CorpusReader]) -> "HeldOut":
        """Read all the rows of these corpora into one set."""
        rows: list[Row] = []
        rows_by_path: dict[str, list[Row]] = {}
        for reader in readers:
            rows += (corpus_rows := list(reader.rows()))
            rows_by_path.setdefault(reader.corpus.path, []).extend(corpus_rows)
        return cls(rows, rows_by_path)

    def get_test_sets(self) -> dict[str | None, "HeldOut"]:
        """Return the sets to score separately, by name.

        If two corpora share a direction, each corpus is a set. Otherwise this is the only one, and
        its name is None.
        """
        pair_counts: Counter[tuple[str, str]] = Counter()
        for rows in self._rows_by_path.values():
            languages = {tuple(sorted(row)) for row in rows}
            pair_counts.update({pair for codes in languages for pair in combinations(codes, 2)})
        if max(pair_counts.values(), default=0) < 2:
            return {None: self}
        names = _name_corpora(list(self._rows_by_path))
        return dict(zip(names, map(HeldOut, self._rows_by_path.values()), strict=True))

    def exclude_pairs(self, keys: SentenceKeys) -> "HeldOut":
        """Return this set without the rows for which `is_pair_in(row, keys)` holds."""
        if not keys:
            return self

        def filter_rows(rows: list[Row]) -> list[Row]:
            return [row for row in rows if not is_pair_in(row, keys)]

        rows_by_path = {path: filter_rows(rows) for path, rows in self._rows_by_path.items()}
        return HeldOut(filter_rows(self.rows), rows_by_path)

    def pairs(self, direction: Direction) -> list[tuple[str, str]]:
        """Return the source and the first reference of every row that has both."""
        source, target = direction
        return [(row[source][0], row[target][0]) for row in self._with(direction)]

    def references(self, direction: Direction) -> list[list[str]]:
        """Return all the references of each row that `pairs` returns."""
        return [row[direction[1]] for row in self._with(direction)]

    def covers(self, direction: Direction) -> bool:
        """Return whether any row has text in both of the direction's languages."""
        source, target = (self._having.get(code, set()) for code in direction)
        return not source.isdisjoint(target)

    def lines(self, language: str) -> list[str]:
        return [row[language][0] for row in self._with([language])]

    def numbers(self, languages: Sequence[str]) -> list[int]:
        """Return the indices of the rows that have text in all of these languages."""
        return sorted(set.intersection(*(self._having.get(code, set()) for code in languages)))

    def _with(self, languages: Sequence[str]) -> Iterator[Row]:
        return (self.rows[number] for number in self.numbers(languages))


def _name_corpora(paths: Sequence[str]) -> list[str]:
    """Return a distinct name for each path, valid as a file name and in an MLflow metric's key."""
    components = [masked(path).replace("{lang}", "").split("/") for path in paths]
    for depth in (1, 2, 3):
        suffixes = ("/".join(parts[-depth:]).removesuffix(".gz") for parts in components)
        names = ["-".join(re.findall(r"\w+", suffix))[-100:] for suffix in suffixes]
        if all(names) and len({name.casefold() for name in names}) == len(paths):
            return names
    return [f"{number}-{name}" for number, name in enumerate(names, 1)]


def sentence_key(line: str) -> str:
    """Return a key that is equal for sentences that differ only in case, spacing or punctuation."""
    return _NOT_WORDS.sub("", line).casefold() or line


def keys_of(rows: Iterable[Row]) -> SentenceKeys:
    """Return the `sentence_key` of every text in the rows, by language."""
    keys: dict[str, set[str]] = {}
    for row in rows:
        for code, texts in row.items():
            keys.setdefault(code, set()).update(map(sentence_key, texts))
    return {code: frozenset(own) for code, own in keys.items()}


def merge_keys(mappings: Iterable[Mapping[str, frozenset[str]]]) -> SentenceKeys:
    """Return the union of the keys of each language that has any."""
    merged: SentenceKeys = {}
    for mapping in mappings:
        for code, keys in mapping.items():
            if keys:
                merged[code] = merged.get(code, frozenset()) | keys
    return merged


def is_pair_in(row: Row, keys: SentenceKeys) -> bool:
    """Return whether `keys` has the row's text in at least two languages."""
    return sum(sentence_key(texts[0]) in keys.get(code, ()) for code, texts in row.items()) > 1


def split(
    corpora: Iterable[Iterable[Row]],
    names: Sequence[str],
    size: int,
    select: RowSelector = list,
    language_counts: Counter[str] | None = None,
) -> Mapping[str, list[Row]]:
    """Choose a held-out set for each name, with up to `size` rows of each corpus.

    No sentence is in two of the sets. Rows are chosen by a hash of their text, so neither their
    order nor a seed matters. `select` returns the eligible rows among a corpus's candidates.

    With `language_counts`, the number of corpora that have each language, corpora that share
    sentences hold out the same ones. Without it they choose independently, as data version 3 does.
    """
    sets: dict[str, list[Row]] = {name: [] for name in names}
    owners: dict[tuple[str, str], str] = {}  # the set that has each sentence, across all corpora
    for rows in corpora:
        candidate_count = _CANDIDATES * size * len(names)
        if language_counts is None:
            candidates, total = _lowest(rows, candidate_count)
        else:
            candidates, total = _rank_rows(rows, candidate_count, language_counts, owners)
        wanted = min(size, int(total * _MOST_HELD))
        counts, taken = dict.fromkeys(names, 0), set[tuple[str, str]]()
        for row in select(candidates):
            sentences = {(code, sentence_key(texts[0])) for code, texts in row.items()}
            claimed = {owners[sentence] for sentence in sentences if sentence in owners}
            name = min(claimed or names, key=counts.__getitem__)
            if len(claimed) < 2 and counts[name] < wanted and taken.isdisjoint(sentences):
                sets[name].append(row)
                counts[name] += 1
                taken |= sentences
                owners |= dict.fromkeys(sentences, name)
    return sets


def _rank_rows(
    rows: Iterable[Row],
    count: int,
    language_counts: Counter[str],
    held_out: Container[tuple[str, str]],
) -> tuple[list[Row], int]:
    """Return the `count` best parallel rows to hold out, and the number of parallel rows.

    Rows with a sentence in `held_out` come first, since training loses them anyway. The order is
    otherwise by the hash of one sentence: that in the language which the most corpora have. Rows
    that repeat this sentence count as one candidate.
    """
    best: dict[tuple[bool, bytes], Row] = {}
    rank_limit, row_count = (True, b"\xff" * 8), 0
    for row in rows:
        if len(row) < 2:
            continue
        row_count += 1
        keys = {code: sentence_key(texts[0]) for code, texts in row.items()}
        language = min(keys, key=lambda code: (-language_counts[code], code))
        digest = hashlib.blake2b(keys[language].encode(), digest_size=8).digest()
        rank = not any(sentence in held_out for sentence in keys.items()), digest
        if rank <= rank_limit:
            best[rank] = min(best.get(rank, row), row, key=lambda other: sorted(other.items()))
            if len(best) > 2 * count:
                best = {key: best[key] for key in sorted(best)[:count]}
                rank_limit = max(best)
    return [best[rank] for rank in sorted(best)[:count]], row_count


def _lowest(rows: Iterable[Row], count: int) -> tuple[list[Row], int]:
    """Return the `count` parallel rows with the lowest hashes, and how many there are in all."""
    total = 0

    def ranked() -> Iterator[tuple[int, int, Row]]:
        nonlocal total
        for row in rows:
            if len(row) > 1:
                text = "\n".join(texts[0] for _, texts in sorted(row.items()))
                digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
                total += 1
                yield int.from_bytes(digest), -total, row  # of equal rows, the later comes first

    lowest = [row for _, _, row in heapq.nsmallest(count, ranked())]
    return lowest, total
