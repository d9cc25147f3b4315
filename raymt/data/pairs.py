"""Filter the sentence pairs of two aligned token stores, and index them by length.

The index lists the usable rows so that neighbours have nearly the same lengths, which lets batches
be cut from it with little padding. A large index is built and read without holding it in memory.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raymt.config.schema import CLEANING_RULES
from raymt.data.token_store import CHUNK, Ints, MappedArray, TokenStore
from raymt.files import read_json, write_json

# The number of rows from which an index is stored on disk. A smaller corpus is indexed in memory
# in about a millisecond, which for thousands of language pairs is far quicker than storing each.
STORED_FROM = 10_000

_BASE = 1 << 13  # above any allowed length, so that first * _BASE + second is a key for both


@dataclass(frozen=True)
class RowFilter:
    """The limits that a sentence pair must meet to be trained on."""

    max_length: int  # pieces, with EOS
    max_ratio: float
    # A seeded draw in [0, 1) for each row must lie in [low, high). Every pair of a multi-way
    # corpus makes the same draws, so a fraction keeps the same rows in all of them.
    low: float = 0.0
    high: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Pairs:
    """The paths of a direction's two token stores and of their index.

    Both directions of a pair share one index, whose first side is the store that sorts first.
    """

    source: Path
    target: Path
    index: Path
    unstored: RowFilter | None = None  # if set, the index is built in memory with this filter

    def reverse(self) -> "Pairs":
        return Pairs(self.target, self.source, self.index, self.unstored)


@dataclass(frozen=True)
class PairCounts:
    """The size of an index, and how many rows its filter dropped."""

    rows: int
    tokens: tuple[int, int]  # on the index's first and second side, with EOS
    padded: int  # the sum of each row's longer side
    dropped: dict[str, int]  # by reason


class PairIndex:
    """An opened index: the usable row numbers, grouped into classes of equal lengths."""

    def __init__(self, pairs: Pairs) -> None:
        self.rows: MappedArray | Ints
        # [classes, 3]: a length class's two lengths, with EOS, and its number of rows.
        self.classes: Ints
        if pairs.unstored:
            first, second = map(TokenStore, sorted([pairs.source, pairs.target]))
            rows, keys, self.dropped = _all_kept(first, second, pairs.unstored)
            order = np.lexsort(_sort_key(*np.divmod(keys, _BASE))[::-1])
            self.rows, keys = rows[order], keys[order]
            starts = np.flatnonzero(np.diff(keys, prepend=-1))
            counts = np.diff(starts, append=len(keys))
            self.classes = np.stack([*np.divmod(keys[starts], _BASE), counts], axis=1)
        else:
            facts = read_json(pairs.index / "index.json")
            self.rows, self.dropped = MappedArray(pairs.index / "rows", "<i8"), facts["dropped"]
            self.classes = np.array(facts["classes"], np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return int(self.classes[:, 2].sum())

    def counts(self) -> PairCounts:
        a, b, rows = self.classes.T
        tokens = int(rows @ a), int(rows @ b)
        return PairCounts(len(self), tokens, int(rows @ np.maximum(a, b)), self.dropped)


def count_pairs(first: TokenStore, second: TokenStore, keep: RowFilter) -> PairCounts:
    """Count what an index of two small stores would hold, without sorting it."""
    rows, keys, dropped = _all_kept(first, second, keep)
    a, b = np.divmod(keys, _BASE)
    return PairCounts(len(rows), (int(a.sum()), int(b.sum())), int(np.maximum(a, b).sum()), dropped)


def write_index(
    folder: Path, first: TokenStore, second: TokenStore, keep: RowFilter, judged: Path | None = None
) -> None:
    """Write the index of two stores into `folder`, without the rows that the file `judged` drops.

    This is a counting sort in two passes: count the rows of each length class, then write each
    row's number in its place.
    """
    folder.mkdir(parents=True, exist_ok=True)
    counts: Counter[int] = Counter()
    dropped: Counter[str] = Counter()
    for _, keys in _kept(first, second, keep, dropped, judged):
        values, numbers = np.unique(keys, return_counts=True)
        counts.update(dict(zip(values.tolist(), numbers.tolist(), strict=True)))
    order = sorted(counts, key=lambda key: _sort_key(*divmod(key, _BASE)))
    starts = np.cumsum([0, *(counts[key] for key in order)]).tolist()
    cursor = dict(zip(order, starts, strict=False))
    with (folder / "rows").open("wb") as file:
        for rows, keys in _kept(first, second, keep, Counter(), judged):
            by_key = np.argsort(keys, kind="stable")
            values, firsts = np.unique(keys[by_key], return_index=True)
            for key, run in zip(values.tolist(), np.split(rows[by_key], firsts[1:]), strict=False):
                file.seek(8 * cursor[key])
                file.write(run.astype("<i8").tobytes())
                cursor[key] += len(run)
    classes = [[*divmod(key, _BASE), counts[key]] for key in order]
    write_json(folder / "index.json", {"dropped": dict(+dropped), "classes": classes})


def _sort_key(first: Any, second: Any) -> tuple[Any, Any]:
    """Return the sort key of a length class. The two lengths are numbers, or arrays of them.

    Classes are sorted by their longer side, and then by the difference between the sides. That
    rises and falls in turn, so neighbours are alike even where the longer side changes.
    """
    longer = (first + second + abs(first - second)) // 2
    return longer, (first - second) * (2 * (longer % 2) - 1)


def _all_kept(
    first: TokenStore, second: TokenStore, keep: RowFilter
) -> tuple[Ints, Ints, dict[str, int]]:
    """Return all the chunks of `_kept` joined together, and the drop counts by reason."""
    dropped: Counter[str] = Counter()
    nothing = np.zeros(0, np.int64)
    rows, keys = zip((nothing, nothing), *_kept(first, second, keep, dropped), strict=True)
    return np.concatenate(rows), np.concatenate(keys), dict(+dropped)


def _kept(
    first: TokenStore,
    second: TokenStore,
    keep: RowFilter,
    dropped: Counter[str],
    judged: Path | None = None,
) -> Iterator[tuple[Ints, Ints]]:
    """Yield the usable row numbers and their length keys, a chunk at a time.

    Each other row is counted in `dropped`, under the first reason that applies. Rows outside the
    filter's fraction are not counted.
    """
    held_out = np.concatenate([first.held_out, second.held_out])
    last_held = min(int(held_out.max(initial=-1)) + 1, first.rows, second.rows)
    total = max(first.filled, second.filled, last_held, judged.stat().st_size if judged else 0)
    for start in range(0, total, CHUNK):
        stop = min(start + CHUNK, total)
        a, b = first.lengths(start, stop), second.lengths(start, stop)
        shorter, longer = np.minimum(a, b), np.maximum(a, b)
        good, held = np.ones(stop - start, bool), np.zeros(stop - start, bool)
        if keep.high - keep.low < 1:
            draw = np.random.default_rng([keep.seed, start]).random(stop - start)
            good = (keep.low <= draw) & (draw < keep.high)
        held[held_out[(start <= held_out) & (held_out < stop)] - start] = True
        faults: dict[str, NDArray[np.bool_]] = {"held_out": held}
        if judged:
            verdicts = np.zeros(stop - start, np.uint8)
            read = np.fromfile(judged, np.uint8, stop - start, offset=start)
            verdicts[: len(read)] = read
            faults |= {rule: verdicts == code for code, rule in enumerate(CLEANING_RULES, 1)}
        faults |= {
            "blank": shorter == 0,
            "too_long": longer + 1 > keep.max_length,
            "length_ratio": longer + 1 > min(keep.max_ratio, _BASE) * (shorter + 1),
        }
        for reason, fault in faults.items():
            dropped[reason] += int(np.count_nonzero(good & fault))
            good &= ~fault
        yield start + good.nonzero()[0], ((a + 1) * _BASE + b + 1)[good]
