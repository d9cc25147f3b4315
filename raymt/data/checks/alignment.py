"""Find stretches of a corpus whose two sides seem swapped, or shifted against each other."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Stretch = tuple[int, int]  # its first and last row, from 0

FEATURES = 1 << 12

_OFFSETS = (1, -1, 2, -2, 3, -3)
_UNRELATED = 7  # an offset at which rows have nothing to do with each other
_BLOCK = 20
_MOST_STRETCHES = 5
_FEWEST_SWAPPED = 5
_CLEAR = 2.0  # the least mean margin, in standard deviations, that is usable; noise has 1.3


def trigrams(lines: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the hashed byte trigrams [n] of the lines' starts, and each trigram's line [n]."""
    encoded = [f" {line[:200].casefold()} ".encode() for line in lines]
    text = np.frombuffer(b"".join(encoded) + b"  ", np.uint8).astype(np.int64)
    hashes = (text[:-2] * 7919 + text[1:-1] * 131 + text[2:]) % FEATURES
    return hashes, np.repeat(np.arange(len(lines)), [len(line) for line in encoded])


def profiles(lines: Sequence[str]) -> NDArray[np.float32]:
    """Return each trigram's share of each line, as [lines, FEATURES]."""
    hashes, owners = trigrams(lines)
    counts = np.zeros((len(lines), FEATURES), np.float32)
    np.add.at(counts, (owners, hashes), 1)
    return np.asarray(counts / counts.sum(1, keepdims=True))


def contrast(first: Sequence[str], second: Sequence[str]) -> Floats | None:
    """Return weights [FEATURES] that tell two sides apart, or None if they are too alike.

    A swap negates the difference between a pair's profiles. The principal axis of the differences
    ignores their signs, so it is right even if half of the sample is swapped.
    """
    differences = profiles(first) - profiles(second)
    differences /= np.linalg.norm(differences, axis=1, keepdims=True) + 1e-9
    sides = np.sign(np.linalg.eigh(differences @ differences.T)[1][:, -1])
    sides *= 1 if sides.sum() > 0 else -1  # most rows are taken to be the right way round
    weights = np.asarray(sides @ differences, np.float64)
    margins = np.abs(differences @ weights - sides)  # less each row's vote for itself
    return weights if margins.mean() > _CLEAR * margins.std() else None


def leanings(lines: Sequence[str], weights: Floats) -> Floats:
    """Return a score [lines] that is higher the more a line looks like the first side."""
    hashes, owners = trigrams(lines)
    return np.bincount(owners, weights[hashes], len(lines)) / np.bincount(owners)


def swapped(margins: NDArray[np.int8]) -> list[Stretch]:
    """Return the stretches whose sides seem to be exchanged.

    `margins` [rows] is 1 where a row's sides lean the usual way, -1 the other way, and else 0.
    """
    evidence = np.where(margins < 0, 1.0, -3.0 * margins)
    return _stretches(evidence, max(_FEWEST_SWAPPED, math.log(len(margins) + 1) - 3))


def shifted(first: NDArray[np.int32], second: NDArray[np.int32]) -> list[tuple[Stretch, int]]:
    """Return the stretches where `second` fits better a few rows away, each with that offset.

    `first` and `second` [rows] are the two sides' lengths in characters.
    """
    a, b = (
        np.log(np.where(side > 0, side + 5.0, np.nan), dtype=np.float32) for side in (first, second)
    )
    if np.count_nonzero(np.isfinite(a + b)) < _BLOCK:
        return []
    a += np.nanmedian(b - a)

    def misfit(offset: int) -> Floats:
        return np.asarray(np.abs(a - np.roll(b, -offset)))

    # Misfits are about exponential: with one mean for translations, and one for unrelated rows.
    best = np.nanmin([_block_means(misfit(offset)) for offset in (0, *_OFFSETS)], axis=0)
    fitting, unrelated = max(0.02, float(np.median(best))), float(np.nanmean(misfit(_UNRELATED)))
    if not unrelated > fitting:
        return []
    found, aligned = [], misfit(0)
    for offset in _OFFSETS:
        odds = np.clip((aligned - misfit(offset)) * (1 / fitting - 1 / unrelated), -2.5, 2.5)
        evidence = np.nan_to_num(odds - 0.25)
        for start, end in _stretches(evidence, 2 * math.log(len(a)) + 4):
            found.append((evidence[start : end + 1].sum(), (start, end), offset))
    # In a shifted stretch several offsets may beat 0, so only the strongest one there is kept.
    kept: list[tuple[Stretch, int]] = []
    for _, (start, end), offset in sorted(found, reverse=True):
        if all(min(end, other[1]) - max(start, other[0]) < (end - start) / 2 for other, _ in kept):
            kept.append(((start, end), offset))
    return sorted(kept[:_MOST_STRETCHES])


def _block_means(values: Floats) -> Floats:
    """Return the means of short runs of rows, taken from all over the corpus."""
    known = values[np.isfinite(values)]
    places = np.linspace(0, max(0, len(known) - _BLOCK), 200).astype(int)
    return np.array([known[at : at + _BLOCK].mean() if len(known) else np.inf for at in places])


def _stretches(evidence: Floats, least: float) -> list[Stretch]:
    """Return the runs of rows with the largest sums of evidence, if those reach `least`."""
    evidence, found = evidence.astype(np.float64), []
    for _ in range(_MOST_STRETCHES):
        sums = np.concatenate([[0], evidence.cumsum()])
        end = int((sums - np.minimum.accumulate(sums)).argmax())
        start = end - int(sums[end::-1].argmin())
        if sums[end] - sums[start] < least:
            break
        found.append((start, end - 1))
        evidence[start:end] = -1e3
    return sorted(found)
