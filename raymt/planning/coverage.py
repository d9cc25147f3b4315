"""Choose a few directions that use every encoder and decoder as evenly as possible."""

from collections import Counter, deque
from collections.abc import Sequence

from raymt.languages import Direction

_UNCOVERED = -1e6  # the cost of a half's first use, so that covering comes before evenness
_OTHER_HALF = 1e-6  # between equal choices, prefer a language that is not yet used at all


def cover_evenly(directions: Sequence[Direction], most: int) -> list[Direction]:
    """Return up to `most` of the directions, in their order.

    They cover as many sources and targets as that many can, and then use them as evenly as they
    can. This is a minimum-cost flow, which grows by one augmenting path at a time.
    """
    if most >= len(directions):
        return list(directions)
    targets: dict[str, list[str]] = {}  # by source
    for source, target in directions:
        targets.setdefault(source, []).append(target)
    # Each target's chosen sources. The inner dicts are sets that keep their order.
    chosen: dict[str, dict[str, None]] = {target: {} for _, target in directions}
    for _ in range(most):
        _add_one(targets, chosen)
    return [(source, target) for source, target in directions if source in chosen[target]]


def _add_one(targets: dict[str, list[str]], chosen: dict[str, dict[str, None]]) -> None:
    """Add one direction to `chosen`, along the cheapest augmenting path.

    One source and one target are then used once more. Directions that were chosen earlier may be
    exchanged for others on the way. A language costs the more, the more it is used already.
    """
    source_uses = Counter(source for sources in chosen.values() for source in sources)
    target_uses = Counter({target: len(sources) for target, sources in chosen.items()})
    source_cost = {
        code: (source_uses[code] or _UNCOVERED) + _OTHER_HALF * target_uses[code]
        for code in targets
    }
    target_cost = {
        code: (target_uses[code] or _UNCOVERED) + _OTHER_HALF * source_uses[code] for code in chosen
    }
    cheapest = min(target_cost.values())

    # Search breadth first for the cheapest path. It goes from a source to a target by a direction
    # that is not chosen, and back to a source by a chosen one.
    source_from: dict[str, str | None] = {}
    target_from: dict[str, str] = {}
    best, end = float("inf"), ""
    for start in sorted(targets, key=source_cost.__getitem__):
        if start in source_from:
            continue
        source_from[start], queue = None, deque([start])
        while queue and source_cost[start] + cheapest < best:
            source = queue.popleft()
            for target in targets[source]:
                if target not in target_from and source not in chosen[target]:
                    target_from[target] = source
                    if (cost := source_cost[start] + target_cost[target]) < best:
                        best, end = cost, target
                    others = [other for other in chosen[target] if other not in source_from]
                    source_from |= dict.fromkeys(others, target)
                    queue.extend(others)

    # Walk the path backwards: choose its free directions, and give up its chosen ones.
    gained: str | None = end
    while gained is not None:
        source = target_from[gained]
        chosen[gained][source] = None
        if (gained := source_from[source]) is not None:
            del chosen[gained][source]
