"""Gather a corpus's statistics in one pass, keeping only a sample and a few bytes for each row."""

import random
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice

import numpy as np
from numpy.typing import NDArray

from raymt.data.checks import alignment
from raymt.data.held_out import sentence_key
from raymt.data.readers.base import Row, Rows
from raymt.languages import Direction

_SAMPLE = 2000
_CONTRASTED = 400  # pairs that show what the two sides look like
_FEWEST_CONTRASTED = 12
_ALL_PAIRS = 6  # with more languages, each is compared with the next only
_CHUNK = 5000


class CorpusStatistics:
    """The lengths and hashes of a corpus's rows, a random sample of them, and any leaks."""

    def __init__(
        self,
        read: Callable[[], Rows],
        languages: Sequence[str],
        watched: Mapping[str, frozenset[str]],
    ) -> None:
        """Read the corpus once. `read` starts a new pass over it.

        `watched` has the `sentence_key` of each validation and test sentence, by language.
        """
        self._read, self.languages = read, languages
        self.rows = 0
        self.sample: list[Row] = []
        # For each language, the first row in which each watched sentence occurs.
        self.seen: dict[str, dict[str, int]] = {code: {} for code in languages}
        hashes = {code: array("q") for code in languages}
        lengths = {code: array("i") for code in languages}
        chooser = random.Random(0)
        for row in read():
            for code in languages:
                text = row[code][0] if code in row else ""
                hashes[code].append(hash(text))
                lengths[code].append(len(text))
                if text and code in watched and (key := sentence_key(text)) in watched[code]:
                    self.seen[code].setdefault(key, self.rows)
            self.rows += 1
            if len(self.sample) < _SAMPLE:
                self.sample.append(row)
            elif (slot := chooser.randrange(self.rows)) < _SAMPLE:
                self.sample[slot] = row
        chooser.shuffle(self.sample)
        self._hashes = {code: np.array(values, np.int64) for code, values in hashes.items()}
        self.lengths = {code: np.array(values, np.int32) for code, values in lengths.items()}

    def lines(self, language: str) -> list[str]:
        """Return one language's lines in the sample."""
        return [row[language][0] for row in self.sample if language in row]

    def whole(self, pair: Direction) -> NDArray[np.bool_]:
        """Return a mask [rows] of the rows that have text on both sides."""
        return np.asarray((self.lengths[pair[0]] > 0) & (self.lengths[pair[1]] > 0))

    def duplicates(self, pair: Direction) -> int:
        """Count the sentence pairs that repeat an earlier one."""
        joint = (self._hashes[pair[0]] * 1_000_003 ^ self._hashes[pair[1]])[self.whole(pair)]
        return len(joint) - len(np.unique(joint))

    def identical(self, pair: Direction) -> int:
        """Count the sentence pairs whose two sides are the same text."""
        return int(((self._hashes[pair[0]] == self._hashes[pair[1]]) & self.whole(pair)).sum())

    @property
    def compared(self) -> list[Direction]:
        """Return the language pairs that are checked for swaps and shifts."""
        codes = self.languages
        ring = zip(codes, [*codes[1:], *codes[:1]], strict=True)
        return list(combinations(codes, 2) if len(codes) <= _ALL_PAIRS else ring)

    def swaps(self) -> Iterator[tuple[Direction, alignment.Stretch]]:
        """Yield each stretch that seems swapped, with its language pair.

        This takes a second pass, since the sample must first show what each side looks like.
        """
        weights = {}
        for pair in self.compared:
            both = (row for row in self.sample if pair[0] in row and pair[1] in row)
            texts = [[row[code][0] for code in pair] for row in islice(both, _CONTRASTED)]
            if len(texts) >= _FEWEST_CONTRASTED:
                weights[pair] = alignment.contrast(*zip(*texts, strict=True))
        clear = {pair: found for pair, found in weights.items() if found is not None}
        margins: dict[Direction, list[NDArray[np.int8]]] = {pair: [] for pair in clear}
        rows = self._read()
        while clear and (chunk := list(islice(rows, _CHUNK))):
            sides = {code: [row.get(code, [""])[0] for row in chunk] for code in self.languages}
            for pair, found in clear.items():
                first, second = (alignment.leanings(sides[code], found) for code in pair)
                margins[pair].append(np.sign(first - second).astype(np.int8))
        for pair, parts in margins.items():
            for stretch in alignment.swapped(np.concatenate(parts) * self.whole(pair)):
                yield pair, stretch
