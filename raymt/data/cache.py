"""The data cache: unpacked text, held-out sets, verdicts, vocabularies, tokens and indexes.

A training corpus of any format first becomes `Sides`, one stream of lines for each language. Each
entry is built from those once, and is looked up by a hash of the content of its inputs.
"""

import dataclasses
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raymt.buckets import transfers
from raymt.data import shards, versions
from raymt.data.cleaning import marks, verdicts
from raymt.data.cleaning.language import LineJudge
from raymt.data.cleaning.summary import summarise
from raymt.data.corpus import CorpusReader
from raymt.data.held_out import RowSelector, sentence_key, split
from raymt.data.lexicon import Lexicon, learn_lexicon
from raymt.data.pairs import (
    STORED_FROM,
    PairCounts,
    PairIndex,
    Pairs,
    RowFilter,
    count_pairs,
    write_index,
)
from raymt.data.readers.base import Row
from raymt.data.sampling import Reservoir
from raymt.data.shards import Arrays, Pool, Work
from raymt.data.sides import Sides, Text, aligned_sides, unpack, unpacked_sides
from raymt.data.token_store import StoreWriter, TokenStore
from raymt.data.vocabulary import Vocabulary, train_vocabulary
from raymt.data.vocabulary_growth import grow_vocabulary
from raymt.files import file_hash, new_folder, read_json, value_hash, write_json
from raymt.messages import with_progress
from raymt.records import HASHES, matches_hashes, write_hashes

log = logging.getLogger(__name__)
_LAYOUT = "v2"  # change it when the entries' files do, so that old entries are not found
_CLEANING = 3  # change it when a cleaning rule does
_VOCABULARY_LINES = 500_000
_COUNTED_LINES = 10_000_000


class Overlap(NamedTuple):
    """The result of searching one text for a set of sentences."""

    keys: frozenset[str]  # of the sentences that the text contains
    match_count: int  # lines that have one of those keys
    line_count: int  # all nonblank lines


def _sort_connected(corpora: Sequence[Sides]) -> list[Sides]:
    """Order corpora so that each shares a language with an earlier one, where that is possible."""
    remaining, ordered, languages = list(corpora), [], set[str]()
    while remaining:
        connected = (i for i, sides in enumerate(remaining) if languages & sides.files.keys())
        ordered.append(remaining.pop(next(connected, 0)))
        languages.update(ordered[-1].files)
    return ordered


class DataCache:
    """Builds each cache entry on first use, and finds it afterwards.

    An entry is a folder that lists its files' hashes. One that does not match them is rebuilt.
    """

    def __init__(self, folder: Path, kept: Path, version: int, pool: Pool | None = None) -> None:
        """Open the cache in `folder`. `kept` has a run's own copies of its vocabularies.

        Those copies outlive the cache. The data's `version` is part of every key. Keys must never
        change, since run folders depend on them: for their fingerprints, for the names of their
        vocabulary files, and for the order of their sentence pairs. Large texts are worked on in
        the `pool`, which changes no byte of an entry.
        """
        self.folder, self.kept, self._version = folder / _LAYOUT, kept, version
        self._pool = pool
        self._file_hash = cache(file_hash)
        self._checked: set[Path] = set()
        self.open_store = cache(TokenStore)
        self._indexed = cache(self._index)

    def sides(self, reader: CorpusReader) -> Sides:
        """Return a corpus as a file of lines for each language, unpacking it if necessary.

        An unpacked copy stores warnings that name the corpus, so its path is part of the key.
        """
        if reader.is_aligned and not reader.reversed_pair:
            return aligned_sides(reader)
        inputs: list[object] = []
        for one in filter(None, (reader, reader.reversed_pair)):
            files = [(self._file_hash(source.path), source.member) for source in one.sources]
            inputs += [files, dataclasses.asdict(one.corpus), one.wanted]
        key = self._key(*inputs)
        return unpacked_sides(reader, self._entry("text", key, partial(unpack, reader)))

    def find_overlap(self, text: Text, keys: frozenset[str]) -> Overlap:
        """Search a text for the lines whose `sentence_key` is in `keys`."""

        def make(directory: Path) -> None:
            found: set[str] = set()
            match_count = line_count = 0
            for shard in self._sharded(text, partial(shards.match_keys, keys), "Searched"):
                matches = shards.gathered(shard)
                found.update(map(sentence_key, matches))
                match_count += len(matches)
                line_count += int(shard["line_count"])
            write_json(directory / "overlap.json", [sorted(found), match_count, line_count])

        entry = self._entry("overlaps", self._key(self._identity(text), sorted(keys)), make)
        found_keys, *counts = read_json(entry / "overlap.json")
        return Overlap(frozenset(found_keys), *counts)

    def held_out(
        self,
        corpora: Sequence[Sides],
        names: Sequence[str],
        size: int,
        select: RowSelector = list,
        selector_key: Sequence[str] = (),
    ) -> dict[str, list[Row]]:
        """Return the sets that `data.hold_out` takes from the training corpora, by name.

        `select` is passed to `split`, and `selector_key` identifies it in the entry's key.
        """

        def make(folder: Path) -> None:
            log.info("Holding out %s sets", " and ".join(names))
            ordered, language_counts = corpora, None
            if self._version >= versions.STRICT:
                ordered = _sort_connected(corpora)
                language_counts = Counter(code for sides in corpora for code in sides.files)
            rows = (with_progress(sides.rows(), "Read %s rows") for sides in ordered)
            write_json(folder / "sets.json", split(rows, names, size, select, language_counts))

        texts = [
            [[code, self._identity((sides, code))] for code in sides.files] for sides in corpora
        ]
        entry = self._entry("held-out", self._key(texts, names, size, *selector_key), make)
        return dict(read_json(entry / "sets.json"))

    def estimated_tokens(self, text: Text) -> float:
        """Return about how many tokens a text has, before there is a vocabulary to count with.

        A token is about four Latin letters, or two Chinese characters. Counting stops after
        `_COUNTED_LINES`, which is plenty for any default.
        """

        def make(folder: Path) -> None:
            sizes = self._sharded(text, shards.measure, "Measured", most=_COUNTED_LINES)
            write_json(folder / "size.json", sum(int(shard["size"]) for shard in sizes) / 8)

        entry = self._entry("sizes", self._key(self._identity(text)), make)
        return float(read_json(entry / "size.json"))

    def vocabulary(
        self, name: str, texts: Sequence[Text], size: int, kind: str, tags: Sequence[str]
    ) -> Path:
        """Return the path of a SentencePiece model trained on `texts`, preferring the run's own."""
        train = partial(train_vocabulary, name, size=size, kind=kind, tags=tags)
        return self._learned_vocabulary(name, texts, train, size, kind, tags)

    def grown_vocabulary(self, name: str, texts: Sequence[Text], old: Path, most: int) -> Path:
        """Return the path of the vocabulary `old` with up to `most` more pieces from `texts`."""
        grow = partial(grow_vocabulary, Vocabulary.load(old), most=most)
        return self._learned_vocabulary(name, texts, grow, self._file_hash(old), most)

    def _learned_vocabulary(
        self,
        name: str,
        texts: Sequence[Text],
        learn: Callable[[list[str]], Vocabulary],
        *settings: object,
    ) -> Path:
        def make(folder: Path) -> None:
            log.info("Building the vocabulary of %s", name)
            sample = Reservoir(_VOCABULARY_LINES)
            for text in texts:
                for shard in self._sharded(text, shards.gather, "Sampled"):
                    sample.add(shards.gathered(shard))
            (folder / file).write_bytes(learn(sample.lines).content)

        key = self._key([self._identity(text) for text in texts], *settings)
        file = f"{key}.model"
        with suppress(OSError, RuntimeError):  # it is missing, or damaged
            if len(Vocabulary.load(self.kept / file)):
                return self.kept / file
        return self._entry("vocabularies", key, make) / file

    def store(self, text: Text, vocabulary: Vocabulary) -> Path:
        """Return the folder of the token store that holds `text` in this vocabulary."""

        def make(folder: Path) -> None:
            corpus, language = text
            log.info("Tokenising %s", corpus.name(language))
            writer = StoreWriter(folder, len(vocabulary))
            hidden: list[int] = []
            threads = 1 if self._pool_for(text) else None
            work = partial(shards.tokenise, vocabulary.content, threads)
            for shard in self._sharded(text, work, "Tokenised", key):
                hidden += (writer.rows + shard["held_out"]).tolist()
                writer.add_joined(shard["tokens"], shard["lengths"])
            writer.finish(hidden)

        key = self._key(self._identity(text), vocabulary.hash)
        return self._entry("tokens", key, make)

    def marks(self, text: Text, judge: LineJudge) -> Path:
        """Return the folder of a text's marks, which are all that cleaning needs of its lines."""

        def make(folder: Path) -> None:
            log.info("Cleaning %s", text[0].name(text[1]))
            found = self._sharded(text, partial(marks.mark, judge, self._version), "Cleaned", key)
            marks.write_marks(folder, (shard["marks"] for shard in found))

        key = self._key(_CLEANING, self._identity(text), vars(judge))
        return self._entry("marks", key, make)

    def line_verdicts(self, marked: Path, held_out: frozenset[str]) -> verdicts.Judged:
        """Judge each line of a marked text on its own. `held_out` has the keys to keep out."""
        key = self._key(marked.name, sorted(held_out))
        make = partial(verdicts.judge_lines, marked=marked, held_out=held_out)
        return verdicts.judged_lines(self._entry("verdicts", key, make), marked)

    def pair_verdicts(self, corpora: Sequence[verdicts.Both], rules: Sequence[str]) -> list[Path]:
        """Judge the sentence pairs of a language pair, and return each corpus's verdicts."""
        key = self._key([[side.verdicts.parent.name for side in both] for both in corpora], rules)
        make = partial(verdicts.judge_pairs, corpora=corpora, rules=rules)
        entry = self._entry("verdicts", key, make)
        return [entry / str(number) for number in range(len(corpora))]

    def summary(self, sides: Sides, languages: Sequence[str], judged: Path) -> dict[str, Any]:
        """Return the counts and samples of the rows that a file of verdicts drops."""

        def make(folder: Path) -> None:
            write_json(folder / "summary.json", summarise(sides, languages, judged))

        texts = [[code, self._identity((sides, code))] for code in languages]
        entry = self._entry("summaries", self._key(texts, self._file_hash(judged)), make)
        return dict(read_json(entry / "summary.json"))

    def pairs(
        self, source: Path, target: Path, keep: RowFilter, judged: Path | None = None
    ) -> tuple[Pairs, PairCounts]:
        """Return the sentence pairs of two token stores that pass the filter, and their counts.

        Both directions share one index, whose first side is the store whose name sorts first.
        `judged` is the file of the pairs' verdicts, if they are cleaned.
        """
        backwards = target.name < source.name
        first, second = (target, source) if backwards else (source, target)
        pairs, counts = self._indexed(first, second, keep, judged)
        return pairs.reverse() if backwards else pairs, counts

    def lexicon(self, corpora: Sequence[Pairs], most_cells: int) -> Lexicon:
        """Return the links between the source and target pieces of a direction's corpora."""

        def make(folder: Path) -> None:
            for name, values in learn_lexicon(corpora, most_cells)._asdict().items():
                np.save(folder / f"{name}.npy", values)

        key = self._key([[pairs.source.name, pairs.index.name] for pairs in corpora], most_cells)
        entry = self._entry("lexicons", key, make)
        return Lexicon(*(np.load(entry / f"{name}.npy") for name in Lexicon._fields))

    def _index(
        self, first: Path, second: Path, keep: RowFilter, judged: Path | None
    ) -> tuple[Pairs, PairCounts]:
        """Index two stores. Cleaned pairs' index is always stored, so workers need no verdicts."""
        cleaning = [self._file_hash(judged)] if judged else []
        key = self._key(first.name, second.name, vars(keep), *cleaning)
        a, b = self.open_store(first), self.open_store(second)
        if max(a.rows, b.rows) < STORED_FROM and not judged:
            return Pairs(first, second, Path(key), keep), count_pairs(a, b, keep)
        entry = self._entry("pairs", key, lambda folder: write_index(folder, a, b, keep, judged))
        pairs = Pairs(first, second, entry)
        return pairs, PairIndex(pairs).counts()

    def _sharded(
        self, text: Text, work: Work, verb: str, key: str | None = None, most: int | None = None
    ) -> Iterator[Arrays]:
        """Yield the result of `work` on each shard of a text, or of its first `most` lines.

        With the `key` of the entry that they make, finished shards are kept until it is complete.
        """
        sides, language = text
        job, pool = shards.Job(sides.reader(language), work), self._pool_for(text)
        compute = partial(pool.map, job) if pool else job.map
        pieces = shards.cut(sides.raw_lines(language), f"{verb} %s lines", most)
        if key and shards.is_worth_saving(sides.files[language]):
            return shards.resuming(compute, pieces, self._saved_shards(key))
        return compute(pieces)

    def _pool_for(self, text: Text) -> Pool | None:
        size = shards.text_size(text[0].files[text[1]])
        return self._pool if self._pool and self._pool.takes(size) else None

    def _saved_shards(self, key: str) -> Path:
        return self.folder / "shards" / key

    def _entry(self, kind: str, key: str, make: Callable[[Path], None]) -> Path:
        """Return an entry's folder, after checking it or having `make` fill it."""
        path = self.folder / kind / key
        if path in self._checked:
            return path
        transfers.fetch_folder(path, HASHES)
        if path.exists() and not matches_hashes(path):
            log.warning("The cache entry %s is damaged, so it is made anew.", path)
            shutil.rmtree(path, ignore_errors=True)
        if not path.exists():
            with new_folder(path) as folder:
                make(folder)
                write_hashes(folder)
            shutil.rmtree(self._saved_shards(key), ignore_errors=True)
        transfers.send_folder(path, HASHES)
        self._checked.add(path)
        return path

    def _identity(self, text: Text) -> list[object]:
        """Return the values that determine a side's lines, for use in a key."""
        sides, language = text
        source = sides.files[language]
        special = [source.member, sides.tagged, sorted(sides.hidden.get(language, ()))]
        plain = [self._file_hash(source.path), sides.encoding(language)]
        dropped = [self._file_hash(sides.verdicts[language])] if language in sides.verdicts else []
        return [*plain, *(special if any(special) else ()), *dropped]

    def _key(self, *values: object) -> str:
        return value_hash(self._version, *values)[:32]
