"""Candidate translations, and the best ways to join those of a line's parts."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from raymt.data.spans import Marked
from raymt.inference.text.pipeline import join_marked


class Candidate(NamedTuple):
    """One translation of a sentence or a line."""

    score: float
    text: Marked
    repaired: bool = False  # whether the model's own output lacked or misplaced something


def best_joins(parts: Sequence[Sequence[Candidate]], space: str, count: int) -> list[Candidate]:
    """Return the `count` best ways to join one candidate of each part, by their mean score."""
    if len(parts) == 1 == len(parts[0]):
        return list(parts[0])
    # Each is a chain of (candidate, the chain before it), so that a long line is not copied often.
    best: list[tuple[float, Any]] = [(0.0, None)]
    for candidates in parts:
        distinct = {c.text: c for c in reversed(candidates)}  # other pieces can spell the same text
        longer = (
            (total + candidate.score / len(parts), (candidate, chain))
            for total, chain in best
            for candidate in distinct.values()
        )
        best = heapq.nlargest(count, longer, key=lambda item: item[0])
    found = []
    for score, chain in best:
        chosen = []
        while chain:
            candidate, chain = chain
            chosen.append(candidate)
        text = join_marked([candidate.text for candidate in reversed(chosen)], space)
        found.append(Candidate(score, text, any(candidate.repaired for candidate in chosen)))
    return found
