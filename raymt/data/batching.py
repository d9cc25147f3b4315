"""Make padded batches within a token budget, and add noise to them for denoising.

The n-th batch of a corpus is computed directly, so a resumed run need not replay the earlier ones.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from raymt.config.schema import LEAST_PADDING
from raymt.data.pairs import PairIndex, Pairs
from raymt.data.token_store import Ints, TokenStore
from raymt.data.vocabulary import DEFAULT_IDS, SpecialIds

# Limits on one batch's padding, tried in turn until the whole epoch's is small enough.
_TOLERANCES = (0.3, 0.15, 0.1, 0.07, LEAST_PADDING)
_REACH = 3  # how far denoising may move a piece
_MASKED = 0.2  # the share of the pieces that denoising masks
_SHUFFLE_BLOCK = 16  # length classes drawn together, which is quicker for each than drawing one


@dataclass(frozen=True)
class Batch:
    """A source and a target, each [sentences, length]: any prompt, pieces, EOS and padding."""

    source: Ints
    target: Ints
    source_ids: SpecialIds = DEFAULT_IDS
    target_ids: SpecialIds = DEFAULT_IDS

    @property
    def target_tokens(self) -> int:
        return int(np.count_nonzero(self.target != self.target_ids.pad_id))


def pad(
    sentences: Sequence[Sequence[int]], ids: SpecialIds = DEFAULT_IDS, min_width: int = 0
) -> Ints:
    """Return sentences as one array [sentences, longest + 1], each followed by EOS and padding.

    The array has at least `min_width` columns.
    """
    sentences = [(*ids.prompt, *sentence) for sentence in sentences] if ids.prompt else sentences
    width = max(min_width, max(map(len, sentences)) + 1)
    suffix = [ids.eos_id] + [ids.pad_id] * width
    tokens: list[int] = []
    for sentence in sentences:
        tokens.extend(sentence)
        tokens.extend(suffix[: width - len(sentence)])
    result = np.empty((len(sentences), width), np.int64)
    struct.pack_into(f"{len(tokens)}q", result.data, 0, *tokens)  # twice as fast as np.fromiter
    return result


def group_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Group sentences' positions by length, with at most `budget` padded tokens in a group."""
    groups: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or (len(groups[-1]) + 1) * (lengths[position] + 1) > budget:
            groups.append([])
        groups[-1].append(position)
    return groups


def cut_batches(classes: Ints, budget: int, max_padding: float) -> Ints:
    """Return the batches' bounds among the sorted rows: the fullest that keep to `max_padding`.

    `classes` has a row (one side's length, the other's, the number of pairs) for each length class.
    `max_padding` is a share of an epoch's tokens.
    """
    listed = classes.tolist()
    tokens = sum((a + b) * count for a, b, count in listed)
    for tolerance in _TOLERANCES:
        bounds, padded = _cut(listed, budget, tolerance)
        if tokens >= (1 - max_padding) * padded:
            break
    return np.array(bounds, np.int64)


def _cut(classes: list[list[int]], budget: int, tolerance: float) -> tuple[list[int], int]:
    """Fill each batch until the budget is spent, or its padding would pass `tolerance`.

    Return the batches' bounds, and their total tokens with padding.
    """
    bounds = [0]
    padded = 0  # the tokens of the closed batches, with their padding
    rows = tokens = first = second = 0  # of the open batch; the last two are its sides' widths
    for a, b, left in classes:
        while left:
            wide_a, wide_b = max(first, a), max(second, b)
            take = min(left, budget // max(wide_a, wide_b) - rows)
            area = (rows + take) * (wide_a + wide_b)
            if rows and (take <= 0 or tokens + take * (a + b) < (1 - tolerance) * area):
                bounds.append(bounds[-1] + rows)
                padded += rows * (first + second)
                rows = tokens = first = second = 0
                continue
            take = max(take, 1)
            rows, tokens, left = rows + take, tokens + take * (a + b), left - take
            first, second = wide_a, wide_b
    return [*bounds, bounds[-1] + rows], padded + rows * (first + second)


def mean_batch(pairs: Pairs, budget: int, max_padding: float) -> tuple[float, float, int]:
    """Return a mean batch's source and target tokens without padding, and an epoch's batches."""
    classes = PairIndex(pairs).classes
    batches = len(cut_batches(classes, budget, max_padding)) - 1
    first, second = classes[:, 2] @ classes[:, :2] / batches
    return (first, second, batches) if pairs.source <= pairs.target else (second, first, batches)


class BatchStream:
    """The endless batches of one direction in one corpus.

    The cuts are the same in every epoch. What changes is the order of the batches, and which of
    the rows of equal lengths fall into each.
    """

    def __init__(
        self, pairs: Pairs, budget: int, seed: int, max_padding: float = LEAST_PADDING
    ) -> None:
        self._source, self._target = TokenStore(pairs.source), TokenStore(pairs.target)
        index = PairIndex(pairs)
        self._rows = index.rows
        self._class_starts = np.concatenate([[0], index.classes[:, 2].cumsum()])
        self._bounds = cut_batches(index.classes, budget, max_padding)
        self._seed = seed
        self._order = lru_cache(2)(self._epoch_order)
        self._shuffles = lru_cache(len(index.classes) // _SHUFFLE_BLOCK + 1)(self._draw_shuffles)

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return len(self._bounds) - 1

    def rows(self, number: int) -> Ints:
        """Return the corpus rows of a batch. `number` counts on through the epochs."""
        epoch, position = divmod(number, len(self))
        batch = self._order(epoch)[position]
        slot, stop = self._bounds[batch : batch + 2].tolist()
        length_class = int(self._class_starts.searchsorted(slot, "right")) - 1
        slots: list[int] = []
        while slot < stop:
            block, offset = divmod(length_class, _SHUFFLE_BLOCK)
            start, size, stride, shift = self._shuffles(epoch, block)[offset].tolist()
            indices = range(slot - start, min(size, stop - start))
            slots += [start + (index * stride + shift) % size for index in indices]
            slot, length_class = start + size, length_class + 1
        return self._rows[np.fromiter(slots, np.int64, len(slots))]

    def batch(
        self,
        number: int,
        source_ids: SpecialIds = DEFAULT_IDS,
        target_ids: SpecialIds = DEFAULT_IDS,
    ) -> Batch:
        """Read a batch, with each side ended and padded by its own vocabulary's ids."""
        rows = self.rows(number)
        source = _read_padded(self._source, rows, source_ids)
        target = _read_padded(self._target, rows, target_ids)
        return Batch(source, target, source_ids, target_ids)

    def _epoch_order(self, epoch: int) -> Ints:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self))

    def _draw_shuffles(self, epoch: int, block: int) -> Ints:
        """Return (start, size, stride, shift) for each length class in a block of them.

        A class's shuffle is i -> (i * stride + shift) % size.
        """
        first, shuffles = block * _SHUFFLE_BLOCK, []
        starts = self._class_starts[first : first + _SHUFFLE_BLOCK + 1].tolist()
        for length_class, (start, stop) in enumerate(pairwise(starts), first):
            size, stride, shift = stop - start, 0, 0
            if size > 1:
                generator = np.random.default_rng([self._seed, epoch, length_class + 1])
                stride, shift = int(generator.integers(size)), int(generator.integers(size))
            while math.gcd(stride, size) != 1:
                stride += 1
            shuffles.append((start, size, stride, shift))
        return np.array(shuffles, np.int64)


def _read_padded(store: TokenStore, rows: Ints, ids: SpecialIds) -> Ints:
    tokens, lengths = store.padded(rows, ids.pad_id)
    tokens[np.arange(len(rows)), lengths] = ids.eos_id
    return np.hstack([np.tile(ids.prompt, (len(rows), 1)), tokens]) if ids.prompt else tokens


def corrupt(tokens: Ints, seed: int, ids: SpecialIds = DEFAULT_IDS) -> Ints:
    """Add noise: shuffle pieces locally and mask some. Lengths stay, and so does the budget."""
    if ids.prompt:
        prompt, rest = np.hsplit(tokens, [len(ids.prompt)])
        return np.hstack([prompt, corrupt(rest, seed, replace(ids, prompt=()))])
    random = np.random.default_rng(seed)
    is_piece = (tokens != ids.pad_id) & (tokens != ids.eos_id)
    places = np.arange(tokens.shape[1]) + np.where(
        is_piece, random.uniform(0, _REACH + 1, tokens.shape), _REACH + 1
    )
    shuffled = np.take_along_axis(tokens, places.argsort(axis=1, kind="stable"), axis=1)
    # Byte fallback means that real text never holds the unknown piece, so it is free as a mask.
    return np.where(is_piece & (random.random(tokens.shape) < _MASKED), ids.unk_id, shuffled)
