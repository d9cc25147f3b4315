"""Give a new vocabulary's pieces the vectors of their translations in another vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from raymt.data.lexicon import Lexicon

MOST_CELLS = 6_000_000  # of word alignment, for one pair of languages

_OWN_SHARE = 0.3  # of a random direction, which keeps synonyms apart
_SPELLING_COUNT = 0.5  # the count of a link between two pieces that are spelled alike


def same_spelling(own: list[str], others: list[str]) -> tuple[list[int], list[int]]:
    """Return the rows in each of two vocabularies of the pieces that both have."""
    rows = {piece: row for row, piece in enumerate(others)}
    common = [row for row, piece in enumerate(own) if piece in rows]
    return common, [rows[own[row]] for row in common]


def translated(
    parent: Tensor, lexicon: Lexicon, alike: tuple[list[int], list[int]], random: Tensor
) -> Tensor:
    """Return each piece's embedding: the mean of its translations' in `parent`, and some noise.

    `alike` pairs the rows of pieces with the same spelling, which count as translations too.
    `random` has a unit vector for each piece. One that has no translation keeps that.
    """
    sources, targets = (
        torch.cat([torch.from_numpy(a), torch.tensor(b, dtype=torch.int64)])
        for a, b in zip(lexicon[:2], alike, strict=True)
    )
    spelled = torch.full((len(alike[0]),), _SPELLING_COUNT)
    counts = torch.cat([torch.from_numpy(lexicon.counts).float(), spelled])
    lengths = parent.norm(dim=1)
    sums = torch.zeros_like(random).index_add_(0, sources, parent[targets] * counts[:, None])
    # A trained embedding's rows differ in length, and a piece takes that of its translations.
    weights = torch.zeros(len(random)).index_add_(0, sources, counts) + 1e-3
    own_lengths = (1e-3 * lengths.mean()).repeat(len(random))
    own_lengths.index_add_(0, sources, lengths[targets] * counts)
    return normalize(normalize(sums) + _OWN_SHARE * random).mul_((own_lengths / weights)[:, None])
