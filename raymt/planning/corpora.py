"""A run's training text, as vocabularies, token stores and filtered sentence pairs."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from raymt.data import versions
from raymt.data.cache import DataCache
from raymt.data.corpus import CorpusReader, link_reversed_pairs
from raymt.data.held_out import keys_of, merge_keys, read_rows
from raymt.data.lexicon import Lexicon
from raymt.data.pairs import PairCounts, Pairs, RowFilter
from raymt.data.readers.aligned import check_aligned
from raymt.data.readers.base import Row
from raymt.data.shards import Pool
from raymt.data.sides import Sides, Text
from raymt.data.source import Source
from raymt.data.token_store import Ints, TokenStore
from raymt.data.vocabulary import SpecialIds, Vocabulary
from raymt.errors import RaymtError
from raymt.files import write_bytes
from raymt.languages import Direction, chosen_directions, direction_name
from raymt.messages import tally
from raymt.model.adapters import tuned_module
from raymt.model.architectures import Architecture, build_architecture
from raymt.model.backbones.base import SIDES
from raymt.model.sharing import Groups
from raymt.planning.base_overlap import BaseTrainingData
from raymt.planning.cleaning import Cleaning
from raymt.planning.groups import letter_pieces, propose, with_groups
from raymt.planning.imported_base import with_new_languages
from raymt.planning.run_config import RunConfig
from raymt.planning.scaling import scaled_to_data
from raymt.storage.model_folder import SourceLengths
from raymt.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Part:
    """The sentence pairs that one corpus gives to one task, after filtering."""

    pairs: Pairs
    counts: PairCounts
    weight: float  # the corpus's, from the config

    @property
    def size(self) -> int:
        return self.counts.rows

    @property
    def dropped(self) -> dict[str, int]:
        return self.counts.dropped


class Corpora:
    """All of a run's training corpora, prepared through the data cache.

    A vocabulary, a token store or an index of pairs is built when it is first asked for, so unused
    languages cost nothing. `run` is the given run, with its defaults scaled to this data. The
    `pool` works on the large texts.
    """

    def __init__(self, run: RunConfig, pool: Pool | None = None) -> None:
        config, data = run.config, run.config.data
        self.run, self._data = run, data
        kept = RunFolder(run.folder).vocabularies
        self._cache = DataCache(config.cache, kept, run.data_version, pool)
        readers = [*self._open_readers("train"), *self._open_readers("mono")]
        # A corpus's number is its place in this list: first data.train, and then data.mono.
        self.sides = list(map(self._cache.sides, readers))
        self.readers = cache(self._open_readers)
        self.base_data = BaseTrainingData(run, pool)
        # The number of lines in each language that are also in data.valid or data.test.
        self.overlap_counts: Counter[str] = Counter()
        without_overlap = self._hide_overlap()
        self.held_out = self._hold_out(without_overlap[: len(data.train)])
        self.held_out_keys = keys_of(row for rows in self.held_out.values() for row in rows)
        if "overlap" in data.cleaning_rules:  # that rule drops the same lines, and reports them
            self.overlap_counts.clear()
        else:
            self.sides = without_overlap
        self.sides = [
            dataclasses.replace(sides, hidden=merge_keys([sides.hidden, self.held_out_keys]))
            for sides in self.sides
        ]
        self.cleaning: Cleaning | None = None
        if data.cleaning_rules:
            scored = [*self.readers("valid"), *self.readers("test")]
            self.cleaning = Cleaning(data, self._cache, self.sides, scored)
            self.sides = self.cleaning.sides
        self._parallel, self._mono = self.sides[: len(data.train)], self.sides[len(data.train) :]
        self._corpora_of: defaultdict[str, set[int]] = defaultdict(set)  # numbers, by language
        for number, corpus in enumerate(self._parallel):
            for code in corpus.files:
                self._corpora_of[code].add(number)
        if config.model.recipe == "fast" and not run.scaled:
            self.run = scaled_to_data(run, self._estimated_tokens())
        self.row_filter = RowFilter(min(data.max_length, config.train.batch_tokens), data.max_ratio)

        # These are used as methods. Each remembers its results, and is documented where it is
        # defined. Only a few vocabularies stay in memory, since a run may have hundreds.
        self.parallel = cache(self._parallel_parts)
        self.text = cache(self._text_parts)
        self.store = cache(self._tokenise)
        self.vocabulary = lru_cache(4)(self._load_vocabulary)

        # These fill up as the data is used. The architecture reads the sizes only when it needs to.
        self.counts: dict[Path, PairCounts] = {}  # by `Pairs.index`
        self.vocabulary_files: dict[str, Path] = {}
        old = run.base.manifest.vocabularies if run.base else {}
        self._vocabulary_sizes = {name: entry.size for name, entry in old.items()}
        self._special_ids: dict[str, SpecialIds] = {}
        self.origin = with_new_languages(run, self.covers)
        self.architecture = self._build_architecture()
        self._check_new_languages_have_text()
        if config.model.groups == "auto":
            grouped = with_groups(self.run.config, self._proposed_groups())
            self.run = dataclasses.replace(self.run, config=grouped)
            self.architecture = self._build_architecture()

    def covers(self, direction: Direction) -> bool:
        """Return whether some parallel corpus has both languages of the direction."""
        return bool(self._corpora_with(direction))

    def has_unpaired(self, language: str) -> bool:
        """Return whether the language has monolingual text.

        That is a corpus in data.mono, or the rows of a parallel corpus that its `fraction` leaves.
        """
        partly_used = [corpus for corpus in self._parallel if corpus.corpus.fraction < 1]
        return any(language in corpus.files for corpus in (*self._mono, *partly_used))

    def build_vocabularies(self, languages: Iterable[str]) -> None:
        """Train or load these languages' vocabularies, so that their modules' sizes are known."""
        for code in languages:
            self.vocabulary(self.architecture.vocabulary(code))

    def keep_vocabularies(self) -> None:
        """Copy the newly built vocabularies from the data cache into the run folder.

        Checkpoints mean nothing without them, and another version of SentencePiece may build
        different ones from the same text.
        """
        for path in self.vocabulary_files.values():
            if path.is_relative_to(self._cache.folder / "vocabularies"):
                write_bytes(self._cache.kept / path.name, path.read_bytes())

    def _parallel_parts(self, direction: Direction) -> list[Part]:
        """Return the direction's pairs, by corpus. It is an error if filtering leaves none."""
        parts = [self.part(number, direction) for number in self._corpora_with(direction)]
        if not any(part.size for part in parts):
            reasons = describe_dropped(parts) or "the files are empty, or the fraction too small"
            cleaning = "the rules in data.clean, " if self.cleaning else ""
            if self.overlap_counts:
                cleaning += "their overlap with data.valid and data.test, "
            raise RaymtError(
                f"{direction_name(direction)} has no usable pair ({reasons}). Check its files, "
                f"{cleaning}and the limits data.max_length, data.max_ratio and train.batch_tokens."
            )
        return parts

    def part(self, number: int, direction: Direction) -> Part:
        """Return the direction's pairs in the corpus with this number. There may be none."""
        corpus = self.sides[number]
        judged = self.cleaning.verdicts(number, direction) if self.cleaning else None
        source, target = (self.store(number, code) for code in direction)
        stores = list(map(self._cache.open_store, (source, target)))
        if stores[0].rows != stores[1].rows and not judged:  # cleaning checks before it blanks
            names = map(corpus.name, direction)
            counts = [(s.rows, max(s.filled, int(s.held_out.max(initial=-1)) + 1)) for s in stores]
            check_aligned(dict(zip(names, counts, strict=True)))
        return self._filtered(corpus, source, target, high=corpus.corpus.fraction, judged=judged)

    def _text_parts(self, language: str, unpaired: bool = False) -> list[Part]:
        """Return a language's sentences, each paired with itself, by corpus.

        Denoising and autoencoding take all of them. Back-translation takes only the `unpaired`
        ones, which are not also trained on with a translation.
        """
        parts = {}  # by token store, since several corpora may share a file
        for number, corpus in enumerate(self.sides):
            fraction = corpus.corpus.fraction
            if number < len(self._parallel):
                low, high = (fraction if unpaired else 0.0), 1.0
            else:
                low, high = 0.0, fraction
            if language in corpus.files and low < 1:
                store = self.store(number, language)
                parts[store] = self._filtered(corpus, store, store, low=low, high=high)
        return [part for part in parts.values() if part.size]

    def lexicon(self, direction: Direction, most_cells: int) -> Lexicon:
        """Return which pieces translate which in a direction, from a sample of its pairs."""
        corpora = [part.pairs for part in self.parallel(direction) if part.size]
        return self._cache.lexicon(corpora, most_cells)

    def piece_counts(self, language: str, pieces: int) -> Ints:
        """Return how often each of a vocabulary's pieces occurs in a sample of a language."""
        stores = {self.store(number, language) for number in self._corpora_of[language]}
        counts = [self._cache.open_store(store).piece_counts(pieces) for store in stores]
        return np.asarray(np.sum(counts, 0), np.int64)

    def lengths(self, language: str) -> SourceLengths:
        """Return the 99th percentile and the maximum of a language's sentence lengths."""
        stores = [TokenStore(part.pairs.source) for part in self.text(language)]
        counts = np.sum(
            [store.length_counts(self.row_filter.max_length) for store in stores], axis=0
        )
        up_to = counts[1:].cumsum()  # up_to[n - 1] sentences have from 1 to n pieces
        total = up_to[-1]
        usual, longest = (1 + np.searchsorted(up_to, [0.99 * total, total])).tolist()
        return SourceLengths(usual, longest)

    def cleaning_report(self) -> list[dict[str, Any]]:
        """Return what data.clean drops from each corpus, for the language pairs used so far."""
        return self.cleaning.report() if self.cleaning else []

    def _build_architecture(self) -> Architecture:
        """Build the architecture, with the base's tuned adapters and those of train.adapter."""
        run, train = self.run, self.run.config.train
        architecture = build_architecture(
            run.config.model, run.languages, self._vocabulary_sizes, self._special_ids, self.origin
        )
        if run.base is None:
            return architecture
        directions: list[Direction] = []
        if train.tunes_adapters:
            wanted = chosen_directions(train.directions, run.config.languages, self.covers)
            directions = list(filter(run.base.is_direct, wanted))
        names = (tuned_module(side, d, train.domain) for d in directions for side in SIDES)
        tuned = dict.fromkeys(names, train.adapter_width) | run.base.manifest.tuned
        return architecture.with_tuned(tuned, train.domain)

    def _proposed_groups(self) -> Groups:
        """Resolve `model.groups: auto`, from the vocabulary of each language that has one."""
        base = self.run.base.manifest if self.run.base else None
        old = base.vocabularies if base else ()
        codes = [code for code in self.run.languages if code in old or self._texts(code)]
        return propose({code: letter_pieces(self.vocabulary(code)) for code in codes}, base)

    def _open_readers(self, role: str) -> list[CorpusReader]:
        """Open the corpora of the list `role` in `data`. That may warn, so it is done only once."""
        return link_reversed_pairs(self.run.reader(one, role) for one in getattr(self._data, role))

    def _estimated_tokens(self) -> list[float]:
        """Return about how many tokens of parallel text each language has, if it has any."""
        sizes: defaultdict[str, dict[Source, float]] = defaultdict(dict)
        for corpus in self._parallel:
            for code, file in corpus.files.items():
                tokens = corpus.corpus.fraction * self._cache.estimated_tokens((corpus, code))
                sizes[code][file] = max(tokens, sizes[code].get(file, 0))
        return [sum(files.values()) for files in sizes.values()]

    def _check_new_languages_have_text(self) -> None:
        old = self.run.base.manifest.languages if self.run.base else ()
        for code in self.run.config.languages:
            if code not in old and not self._texts(code):
                raise RaymtError(
                    f"No corpus has text in '{code}'. Add one to data.train, or take the "
                    "language out of `languages`."
                )

    def _hide_overlap(self) -> list[Sides]:
        """Return the corpora with the sentences of data.valid and data.test hidden.

        A text hides only the sentences that it contains, so its cache entries and the run's
        fingerprints do not depend on a test set that is disjoint from it.
        """
        if self.run.data_version < versions.STRICT:
            return self.sides
        readers = [*self.readers("valid"), *self.readers("test")]
        keys = keys_of(row for reader in readers for row in reader.rows(reader.reading()))
        corpora, line_counts = [], Counter[str]()
        for sides in self.sides:
            hidden = {}
            for code in filter(keys.__contains__, sides.files):
                overlap = self._cache.find_overlap((sides, code), keys[code])
                hidden[code] = overlap.keys
                line_counts[code] += overlap.line_count
                self.overlap_counts += Counter({code: overlap.match_count})
            corpora.append(dataclasses.replace(sides, hidden=hidden))
        for code, count in self.overlap_counts.items():
            if count == line_counts[code]:
                raise RaymtError(
                    f"All {count:,} training lines in {code} are also in data.valid or data.test, "
                    "so none is left to train on. Give separate files, or use data.hold_out."
                )
        return corpora

    def _hold_out(self, corpora: list[Sides]) -> dict[str, list[Row]]:
        """Take the rows for data.hold_out's `valid` and `test` sets, and return them by set.

        Only the sets that the config lacks are taken, and no pair that the base was trained on.
        """
        data = self._data
        if not data.hold_out:
            return {}
        names = [name for name in ("valid", "test") if not getattr(data, name)]
        if not names:
            raise RaymtError(
                "data.hold_out is not needed, since the config gives both data.valid and "
                "data.test. Remove data.hold_out."
            )
        if self.run.base and self.run.data_version >= versions.STRICT:
            paths = RunFolder(self.run.folder)
            if paths.has_work():  # the base's corpora may have changed since the run began
                stored = {name: read_rows(paths.held_out(name)) for name in names}
                if all(stored.values()):
                    return stored
            select = self.base_data.remove_trained_rows
            base_key = [self.run.base.id, str(self.run.config.base)]
            sets = self._cache.held_out(corpora, names, data.hold_out, select, base_key)
            if not all(sets.values()):
                raise RaymtError(
                    "data.hold_out found too few pairs that the base model was not trained on. "
                    "Add data, or give data.valid and data.test in its place."
                )
            return sets
        sets = self._cache.held_out(corpora, names, data.hold_out)
        if not all(sets.values()):
            raise RaymtError(
                "data.hold_out takes at most a tenth of a corpus for each set, and these have too "
                "few different pairs for that. Add data, or remove the setting."
            )
        return sets

    def _corpora_with(self, direction: Direction) -> list[int]:
        """Return the numbers of the parallel corpora that have both languages."""
        return sorted(self._corpora_of[direction[0]] & self._corpora_of[direction[1]])

    def _filtered(
        self,
        corpus: Sides,
        source: Path,
        target: Path,
        low: float = 0.0,
        high: float = 1.0,
        judged: Path | None = None,
    ) -> Part:
        """Filter two aligned token stores, and keep the rows whose draw is in [low, high).

        Each row has a seeded random draw in [0, 1), which is how a corpus's `fraction` is taken.
        `judged` is the file of the rows' verdicts, if they are cleaned.
        """
        keep = self.row_filter
        if high - low < 1:
            keep = dataclasses.replace(keep, low=low, high=high, seed=self.run.config.train.seed)
        pairs, counts = self._cache.pairs(source, target, keep, judged)
        self.counts[pairs.index] = counts
        return Part(pairs, counts, corpus.corpus.weight)

    def _tokenise(self, number: int, language: str) -> Path:
        """Tokenise one language of a corpus, and return the folder of its token store."""
        corpus = self.sides[number]
        vocabulary = self.vocabulary(self.architecture.vocabulary(language))
        return self._cache.store((corpus, language), vocabulary)

    def _load_vocabulary(self, name: str) -> Vocabulary:
        """Load the vocabulary of this name, training it if need be, and note its file and size."""
        self.vocabulary_files[name] = self._vocabulary_file(name)
        vocabulary = Vocabulary.load(self.vocabulary_files[name])
        self._vocabulary_sizes[name] = len(vocabulary)
        self._special_ids[name] = vocabulary.special_ids
        return vocabulary

    def _vocabulary_file(self, name: str) -> Path:
        """Return the base model's vocabulary, grown if asked, or else one trained on its text."""
        base, data = self.run.base, self._data
        codes = [c for c in self.run.languages if self.architecture.vocabulary(c) == name]
        if base and name in base.manifest.vocabularies:
            if not (grown := [code for code in codes if code in data.new_pieces]):
                return base.vocabulary_file(name)
            texts = [text for code in grown for text in self._texts(code)]
            most = sum(data.new_pieces[code] for code in grown)
            return self._cache.grown_vocabulary(name, texts, base.vocabulary_file(name), most)
        texts = [text for code in codes for text in self._texts(code)]
        tags = self.architecture.tags
        return self._cache.vocabulary(
            ", ".join(codes), texts, data.vocab_size, data.vocab_type, tags
        )

    def _texts(self, language: str) -> list[Text]:
        """Return the language's side of every corpus, counting a shared file once."""
        corpora = [c for c in self.sides if language in c.files]
        return list({c.files[language]: (c, language) for c in corpora}.values())


def total_dropped(parts: Iterable[Part]) -> dict[str, int]:
    """Return how many pairs the filters dropped from the parts, by reason."""
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part.dropped)
    return dict(total)


def describe_dropped(parts: Iterable[Part]) -> str:
    """Return `total_dropped` in words, or an empty string if nothing was dropped."""
    return tally(total_dropped(parts))
