"""Learn which pieces translate each other, by word alignment of a sample of sentence pairs.

The model is IBM model 1 (Brown et al. 1993) with fast_align's preference for the diagonal (Dyer et
al. 2013), trained in both directions. A link counts as the product of its two posteriors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raymt.data.pairs import PairIndex, Pairs
from raymt.data.token_store import Ints, TokenStore

Floats = NDArray[np.float64]

_ITERATIONS = 5
_UNALIGNED = 0.08  # the prior probability that a token translates no other
_TENSION = 2.0  # how strongly links are drawn to the diagonal
_LINKS_A_PIECE = 16  # the strongest are kept


class Lexicon(NamedTuple):
    """Links between source and target pieces, with their expected counts in the sample."""

    sources: Ints
    targets: Ints
    counts: Floats


def learn_lexicon(corpora: Sequence[Pairs], most_cells: int) -> Lexicon:
    """Align a sample of the corpora, and return each source piece's strongest links.

    A sentence pair has a cell for every source token with every target token. The sample has about
    `most_cells` of them, which bounds the time and the memory whatever the corpora's size.
    """
    (source, source_lengths), (target, target_lengths) = _sample(corpora, most_cells)
    in_source, in_target, distances = _cells(source_lengths, target_lengths)
    base = int(target.max()) + 1
    keys, link_of = np.unique(source[in_source] * base + target[in_target], return_inverse=True)
    sources, targets = np.divmod(keys, base)
    closeness = np.exp(-_TENSION * distances)
    agreed = _posteriors(link_of, sources, in_target, target, closeness)
    agreed *= _posteriors(link_of, targets, in_source, source, closeness)
    counts = np.bincount(link_of, agreed).astype(np.float64)

    order = np.lexsort((-counts, sources))
    ranks = np.arange(len(order)) - np.searchsorted(sources, sources)  # `sources` is sorted
    kept = order[ranks < _LINKS_A_PIECE]
    return Lexicon(sources[kept], targets[kept], counts[kept])


def _sample(corpora: Sequence[Pairs], most_cells: int) -> list[tuple[Ints, Ints]]:
    """Return the source and target side of evenly spread rows, each as its tokens and lengths."""
    indexes = list(map(PairIndex, corpora))
    cells = sum(int((a - 1) * (b - 1) @ n) for a, b, n in (index.classes.T for index in indexes))
    share = min(1.0, most_cells / cells)
    sides: list[list[tuple[Ints, Ints]]] = [[], []]
    for pairs, index in zip(corpora, indexes, strict=True):
        count = int(np.ceil(len(index) * share))
        # The index is sorted by length, so a group of neighbours needs little padding.
        places = np.arange(count) * len(index) // count
        for group in np.array_split(places, -(-count // 1000)):
            for side, folder in zip(sides, (pairs.source, pairs.target), strict=True):
                tokens, lengths = TokenStore(folder).padded(index.rows[group])
                side.append((tokens[np.arange(tokens.shape[1]) < lengths[:, None]], lengths))
    return [
        (np.concatenate([part[0] for part in side]), np.concatenate([part[1] for part in side]))
        for side in sides
    ]


def _cells(sources: Ints, targets: Ints) -> tuple[Ints, Ints, Floats]:
    """Return each cell's two token positions in the sample, and its distance from the diagonal.

    The arguments are the sentences' lengths.
    """
    sizes = sources * targets
    sentence = np.repeat(np.arange(len(sizes)), sizes)
    i, j = np.divmod(
        np.arange(len(sentence)) - (sizes.cumsum() - sizes)[sentence], targets[sentence]
    )
    distances = np.abs((i + 0.5) / sources[sentence] - (j + 0.5) / targets[sentence])
    i += (sources.cumsum() - sources)[sentence]
    j += (targets.cumsum() - targets)[sentence]
    return i, j, distances


def _posteriors(
    link_of: Ints, given: Ints, token_of: Ints, tokens: Ints, closeness: Floats
) -> Floats:
    """Train one direction by EM, and return the posterior probability of each cell.

    Each cell has a link, `link_of`, and a place `token_of` among the `tokens` that are explained.
    `given` has each link's piece on the other side.
    """
    prior = (1 - _UNALIGNED) * closeness / np.bincount(token_of, closeness)[token_of]
    unaligned = _UNALIGNED * (np.bincount(tokens) / len(tokens))[tokens]
    translation = np.ones(len(given))
    for _ in range(_ITERATIONS):
        posteriors: Floats = translation[link_of] * prior
        posteriors /= (np.bincount(token_of, posteriors) + unaligned)[token_of]
        counts = np.bincount(link_of, posteriors)
        translation = counts / (np.bincount(given, counts)[given] + 1e-3)
    return posteriors
