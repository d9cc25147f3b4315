"""Group a step's micro-batches into packs, each of which goes through the model in one pass."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raymt.planning.placement import Need, Placement, Route
from raymt.planning.tasks import Task


@dataclass(frozen=True)
class Pack:
    """Micro-batches of one task that have the same encoding and the same decoding worker."""

    task: Task
    route: Route
    members: tuple[int, ...]  # their indices in the step


def make_packs(
    tasks: Sequence[Task], needs: Sequence[Need], placement: Placement, most: int
) -> list[Pack]:
    """Group a step's micro-batches, given by their tasks and needs, at `most` to a pack.

    Without replicas the groups do not depend on the workers, so neither does any rounding.
    """
    routes = placement.route(needs)
    if most > 1:
        routes = _regroup_routes(needs, routes, placement)
    groups: dict[tuple[Task, Route], list[int]] = {}
    for index, key in enumerate(zip(tasks, routes, strict=True)):
        groups.setdefault(key, []).append(index)
    packs = []
    for (task, route), indices in groups.items():
        # Cut the group into as few packs as may be, of nearly equal size.
        count = math.ceil(len(indices) / most)
        cuts = [len(indices) * k // count for k in range(count + 1)]
        packs += [Pack(task, route, tuple(indices[cuts[k] : cuts[k + 1]])) for k in range(count)]
    return sorted(packs, key=lambda pack: pack.members[0])


def _regroup_routes(
    needs: Sequence[Need], routes: Sequence[Route], placement: Placement
) -> list[Route]:
    """Reassign micro-batches among a module's replicas, so that they form large packs.

    `Placement.route` deals them out in turns, which would cut every direction into small packs.
    Here each replica keeps its number of micro-batches. It first takes those whose other half it
    can run too, and then consecutive ones.
    """
    chosen = [list(route) for route in routes]
    for side in (1, 0):  # decoders first
        users: dict[str, list[int]] = {}  # micro-batches, by the first module of this half
        for index, need in enumerate(needs):
            users.setdefault(need[side][0], []).append(index)
        for indices in users.values():
            quota = Counter(sorted(routes[index][side] for index in indices))
            unassigned = []
            for index in indices:
                encoder_owners = placement.owners[needs[index][0][0]]
                preferred = encoder_owners if side else [chosen[index][1]]
                if (worker := next((w for w in preferred if quota[w]), None)) is None:
                    unassigned.append(index)
                else:
                    chosen[index][side] = worker
                    quota[worker] -= 1
            for index, worker in zip(unassigned, quota.elements(), strict=True):
                chosen[index][side] = worker
    return [(encoder, decoder) for encoder, decoder in chosen]
