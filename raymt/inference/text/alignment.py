"""Put stand-ins into a translation that lacks them, by aligning its words with the source's.

The alignment is by prediction difference: each source word is left out in turn, and a target word
belongs to the source words without which it becomes improbable. That needs only the model's scores,
so it works with every backbone and with exports.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raymt.data import stand_ins
from raymt.data.stand_ins import CLOSERS, HINT, OPENERS, SINGLES
from raymt.data.words import Words

Floats = NDArray[np.float64]
Ids = tuple[int, ...]

_MOST_PROBES = 64  # a longer source is left out several words at a time
_TENSION = 1.0  # how strongly links are drawn to the diagonal
_FLOOR = 0.02  # of a link's weight, so that the diagonal decides where nothing else does
_INSIDE = 0.5  # the share of a word's links that must go to a pair's words
_BARRED = 0.49  # the most that counts for a punctuation mark, so that no pair ends with one


class _Item(NamedTuple):
    """A single stand-in or a pair, and the pieces of the plain source that it covers."""

    first: str  # the single or the opener; empty if a cut left that in another segment
    last: str  # the closer, if any
    start: int
    stop: int


@dataclass
class _Links:
    """How much each target word [columns] depends on each source word [rows]."""

    falls: Floats  # in log-probability
    shares: Floats  # each column sums to 1


class Segment:
    """A source with stand-ins: what the model is shown of it, and how its output is repaired.

    A model that was not `taught` stand-ins is shown the source without them.
    """

    def __init__(self, ids: Ids, words: tuple[Words, Words], taught: bool) -> None:
        self._words, self._taught = words, taught
        self._wanted = [c for c in map(words[0].stand_ins.get, ids) if c and c != HINT]
        self._plain: list[int] = []
        self._items: list[_Item] = []  # outer pairs come before those inside them
        if self._wanted:
            self._take_apart(ids)
        self.shown = tuple(self._plain) if self._wanted and not taught else ids

    def is_sound(self, output: Sequence[int]) -> bool:
        """Return whether an output has the source's stand-ins and nesting, and no empty pair."""
        target = self._words[1]
        written = "".join(target.stand_ins.get(n, " " * (target.texts[n] != " ")) for n in output)
        if sorted(written.replace(" ", "")) != sorted(self._wanted):
            return False
        if not self._wanted:
            return True
        return _nesting(written) == _nesting(self._wanted) and all(
            a + b not in written
            and [c for c in written if c in (a, b)] == [c for c in self._wanted if c in (a, b)]
            for a, b in zip(OPENERS, CLOSERS, strict=True)
        )

    def without_pairs(self, output: Sequence[int]) -> Ids:
        """Return an output with no stand-ins but the singles that the source has."""
        left, kept = [c for c in self._wanted if c in SINGLES], []
        for number in output:
            character = self._words[1].stand_ins.get(number)
            if character in left:
                left.remove(character)
            elif character:
                continue
            kept.append(number)
        return tuple(kept)

    def probes(self) -> list[Ids]:
        """Return the sources to score an output with: the whole, and then one without each word."""
        plain = tuple(self._plain)
        return [plain, *(plain[:start] + plain[stop:] for start, stop in pairwise(self._bounds))]

    def repaired(self, output: Ids, log_probs: Sequence[Sequence[float]]) -> list[int]:
        """Return an output of `without_pairs` with all stand-ins. `log_probs` are the probes'."""
        target = self._words[1]
        bounds = target.bounds(output)
        words = [list(output[start:stop]) for start, stop in pairwise(bounds)]
        texts = [target.text(word).strip() for word in words]
        links = _links(np.array(log_probs)[:, : len(output)], bounds)
        after: defaultdict[int, list[str]] = defaultdict(list)  # singles, by the word before them
        present = [text[0] for text in texts if text[:1] and text[0] in SINGLES]
        for item in (item for item in self._items if item.first and item.first in SINGLES):
            if item.first in present:
                present.remove(item.first)
            else:
                after[self._word_before(item, links, texts)].append(item.first)
        opening: defaultdict[int, list[str]] = defaultdict(list)
        closing: defaultdict[int, list[str]] = defaultdict(list)
        for item, first, last in self._runs(links, texts):
            opening[first].append(item.first)
            closing[last].insert(0, item.last)
        result = stand_ins.ids_of(target.vocabulary, "".join(after[-1]))
        for place, pieces in enumerate(words or [[]]):
            result += stand_ins.ids_of(target.vocabulary, "".join(opening[place]))
            result += pieces
            result += stand_ins.ids_of(target.vocabulary, "".join(closing[place] + after[place]))
        return result

    def _take_apart(self, ids: Ids) -> None:
        """Fill `_plain` and `_items`."""
        source, plain, items = self._words[0], self._plain, self._items
        opened: list[int] = []
        in_hint = False
        for number in ids:
            character = source.stand_ins.get(number)
            if character is None:
                plain += [] if in_hint else [number]
            elif character in SINGLES:
                pieces = [number] if self._taught else []
                items.append(_Item(character, "", len(plain), len(plain) + len(pieces)))
                plain += pieces
            elif character in OPENERS:
                opened.append(len(items))
                items.append(_Item(character, "", len(plain), len(ids) * 8))
            elif character in CLOSERS and opened:
                place = opened.pop()
                items[place] = items[place]._replace(last=character, stop=len(plain))
            elif character in CLOSERS:
                items.insert(0, _Item("", character, 0, len(plain)))
            in_hint = character == HINT or (in_hint and character is None)

    @cached_property
    def _bounds(self) -> list[int]:
        """The bounds of the source's words. No word lies across the edge of an item."""
        bounds = self._words[0].bounds(self._plain)
        edges = (edge for item in self._items for edge in (item.start, item.stop))
        step = -(-len(bounds) // _MOST_PROBES)
        return sorted({*bounds[::step], bounds[-1], *(min(e, bounds[-1]) for e in edges)})

    def _rows(self, item: _Item) -> list[int]:
        return [n for n, start in enumerate(self._bounds[:-1]) if item.start <= start < item.stop]

    def _word_before(self, item: _Item, links: _Links, texts: Sequence[str]) -> int:
        """Return the word that a dropped single goes after, or -1: the best cut of the links."""
        start, stop = (bisect_left(self._bounds, edge) for edge in (item.start, item.stop))
        if not texts or not start:
            return -1
        gains = (links.shares[:start].sum(0) - links.shares[stop:].sum(0)).cumsum()
        if len(texts) > 1 and stop < len(links.shares) and not texts[-1].isalnum():
            gains = gains[:-1]  # it stays before the full stop
        return int(gains.argmax())

    def _runs(self, links: _Links, texts: Sequence[str]) -> Iterator[tuple[_Item, int, int]]:
        """Yield each pair, outer ones first, with the first and the last of the words inside it.

        A pair stays inside its parent, and shares no word with another while there are enough.
        """
        pairs = [item for item in self._items if item.last or item.first in OPENERS]
        inner: defaultdict[int, list[int]] = defaultdict(list)  # the pairs directly inside each
        stack: list[int] = []
        for number, item in enumerate(pairs):
            while stack and pairs[stack[-1]].stop <= item.start:
                stack.pop()
            inner[stack[-1] if stack else -1].append(number)
            stack.append(number)
        least = [1] * len(pairs)  # words
        for number in reversed(range(len(pairs))):
            least[number] = max(1, sum(least[child] for child in inner[number]))
        texts = texts or [""]
        runs = {-1: (0, len(texts) - 1)}
        for parent in range(-1, len(pairs)):
            first, last = runs[parent]
            if parent >= 0:
                yield pairs[parent], first, last
            gains = [self._gains(pairs[n], links, texts)[first : last + 1] for n in inner[parent]]
            shared = _share_out(gains, [least[n] for n in inner[parent]])
            for number, (start, end) in zip(inner[parent], shared, strict=True):
                runs[number] = first + start, first + end

    def _gains(self, item: _Item, links: _Links, texts: Sequence[str]) -> Floats:
        """Return how much a pair gains by holding each word. Its likeliest word always gains."""
        if not links.shares.size:
            return np.ones(len(texts))
        rows = self._rows(item)
        shares = links.shares[rows].sum(0)
        if not self._words[0].text(self._plain[item.start : item.stop]).replace(" ", "").isalnum():
            is_allowed = np.array(list(map(bool, texts)))
        else:
            is_allowed = np.array([any(c.isalnum() or c in SINGLES for c in t) for t in texts])
        gains: Floats = np.where(is_allowed, shares, np.minimum(shares, _BARRED)) - _INSIDE
        if gains.max() <= 0:
            gains[(shares * (links.falls[rows].sum(0) + _FLOOR) * is_allowed).argmax()] = _FLOOR
        return gains


def _share_out(gains: Sequence[Floats], least: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first and the last word of each of some pairs that lie side by side.

    Each first claims its best word, the surest pair first, and then grows over the free ones.
    """
    order = sorted(range(len(gains)), key=lambda number: -gains[number].max())
    is_free = np.ones(len(gains[0]) if gains else 0, bool)
    runs = {}
    for number in order:
        own = np.where(is_free, gains[number], -len(is_free)) if is_free.any() else gains[number]
        sums = np.concatenate([[0], own.cumsum()])
        last = int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax())
        first = int(sums[: last + 1].argmin())
        best = first + int(own[first : last + 1].argmax())
        runs[number], is_free[best] = (best, best), False
    for number in order:
        own, (best, _) = gains[number], runs[number]
        low = high = best
        while low and is_free[low - 1]:
            low -= 1
        while high + 1 < len(own) and is_free[high + 1]:
            high += 1
        first = best - int(own[low : best + 1][::-1].cumsum().argmax())
        last = best + int(own[best : high + 1].cumsum().argmax())
        last = min(high, max(last, first + least[number] - 1))
        first = max(low, min(first, last - least[number] + 1))
        runs[number], is_free[first : last + 1] = (first, last), False
    return [runs[number] for number in range(len(gains))]


def _nesting(characters: Iterable[str]) -> Counter[str] | None:
    """Count each opener together with those around it. Pairs that cross give None."""
    found: Counter[str] = Counter()
    stack = ""
    for character in characters:
        if character in OPENERS:
            found[stack := stack + character] += 1
        elif character in CLOSERS and stack:
            if stack[-1] != OPENERS[CLOSERS.index(character)]:
                return None
            stack = stack[:-1]
    return found


def _links(log_probs: Floats, bounds: Sequence[int]) -> _Links:
    """Turn the probes' log-probabilities [1 + source words, target pieces] into links of words."""
    by_piece = np.maximum(np.nan_to_num(log_probs[0] - log_probs[1:]), 0)
    falls = np.add.reduceat(by_piece, bounds[:-1], axis=1) if by_piece.size else by_piece
    if not falls.size:
        falls = np.zeros((len(by_piece), len(bounds) - 1))
    rows, columns = ((np.arange(count) + 0.5) / max(1, count) for count in falls.shape)
    weights = (falls + _FLOOR) * np.exp(-_TENSION * np.abs(rows[:, None] - columns))
    # A source word that explains another target word better counts for less.
    weights *= weights / weights.max(1, keepdims=True, initial=_FLOOR)
    return _Links(falls, weights / weights.sum(0))
