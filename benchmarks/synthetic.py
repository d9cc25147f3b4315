"""Generated corpora, for measurements that depend on sizes and not on meaning."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

_LETTERS = np.array(list("abcdefghijklmnopqrstuvwxyz"))


def codes(count: int) -> list[str]:
    """Return `count` language codes: English, and then invented ones."""
    return ["en", *(f"l{number:03}" for number in range(1, count))]


def write_corpus(
    pattern: Path, languages: Sequence[str], lines: int, words: int, seed: int = 0
) -> str:
    """Write line-aligned files of 10 to 30 words a line, and return their path for a config.

    `words` is the size of the lexicon. Languages differ only in how they spell it.
    """
    random = np.random.default_rng(seed)
    lengths = random.integers(10, 31, lines)
    rows = np.split(random.integers(words, size=lengths.sum()), lengths.cumsum()[:-1])
    pattern.parent.mkdir(parents=True, exist_ok=True)
    for code in languages:
        letters = np.random.default_rng(list(code.encode())).choice(_LETTERS, (words, 5))
        lexicon = letters.view("<U5")[:, 0]
        text = "".join(" ".join(lexicon[row]) + "\n" for row in rows)
        Path(str(pattern).replace("{lang}", code)).write_text(text)
    return str(pattern)
