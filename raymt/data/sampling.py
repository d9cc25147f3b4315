"""Take a uniform sample of a stream of lines, by reservoir sampling."""

import random
from collections.abc import Sequence

import numpy as np

from raymt.data.token_store import Ints

_WORD = 32  # bits that Python's generator makes at a time


class Reservoir:
    """A sample of at most `size` of the lines that have been added, in `lines`.

    Once it is full, the n-th line takes the place `Random(0).randrange(n)` if that exists.
    Vocabularies depend on exactly these draws.
    """

    def __init__(self, size: int) -> None:
        self.lines: list[str] = []
        self._size, self._seen, self._chooser = size, 0, random.Random(0)

    def add(self, lines: Sequence[str]) -> None:
        done = min(len(lines), self._size - len(self.lines))
        self.lines += lines[:done]
        self._seen += done
        while done < len(lines):
            places = draws(self._chooser, self._seen + 1, len(lines) - done)
            for number in np.flatnonzero(places < self._size).tolist():
                self.lines[places[number]] = lines[done + number]
            done += len(places)
            self._seen += len(places)


def draws(chooser: random.Random, first: int, most: int) -> Ints:
    """Return `randrange(first)`, `randrange(first + 1)` and so on: at most `most`, and maybe none.

    This is one process's work however many workers there are, so it is vectorised. `randrange(n)`
    takes the top bits of a word, as many as n has, and tries again unless they are below n. Each
    try's n depends on how many before it succeeded, which is found by iterating until it settles.
    """
    bits = first.bit_length()
    if bits > _WORD:
        return np.array([chooser.randrange(first + n) for n in range(most)], np.int64)
    count = min(most, (1 << bits) - first)  # so that no n has more bits
    tries = (np.frombuffer(chooser.randbytes(4 * count), "<u4") >> (_WORD - bits)).astype(np.int64)
    good = tries < first
    while not np.array_equal(good, better := tries < first + good.cumsum() - good):
        good = better
    return np.asarray(tries[good])
