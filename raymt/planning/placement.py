"""Choose which workers hold each module, and route each step's micro-batches to them.

Routing comes first in this file. Given the modules' owners, it chooses the workers for each
micro-batch, and splits the work into waves.

`place` then chooses the owners, so that sampled steps take the least time. Modules that work
together in some half form a unit, which is placed whole. With a tied embedding, a language's
encoder, embedding and decoder are one unit. A few replica counts are tried, from none upwards, and
more replicas are kept only when they shorten the steps enough.

Layers that languages share belong to no unit. They get a replica on every worker with a unit that
uses them. A group's units are first tried together, which spares its layers those replicas.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from raymt.planning.islands import connected

# Both are indexed by side: 0 for the encoder, and 1 for the decoder.
Need = tuple[tuple[str, ...], tuple[str, ...]]  # the modules that a micro-batch needs on each side
Route = tuple[int, int]  # the worker that runs each side

# A decoder has cross-attention and the output layer, and costs about two encoders.
SIDE_COSTS = (1, 2)

LARGEST_WAVE = 2  # packs that one worker encodes in a wave, and packs that it decodes
WAVES_IN_FLIGHT = 2  # one is sent between workers while the other is computed

# The limits on the sample of steps that planning routes.
_MOST_ROUTED = 10_000  # micro-batches
_FEWEST_ROUTED = 4  # steps

Ints = NDArray[np.int64]
Bundles = list[list[int]]  # of units that go to the same worker
Owners = list[tuple[int, ...]]  # the workers of each bundle
_MOST_SWAPPED = 8  # bundles
_WORTH_REPLICAS = 0.95  # more replicas must cut the steps' time to this share of the best so far


@dataclass(frozen=True)
class Placement:
    """Which workers own each module. A module with several owners has a replica on each."""

    workers: int
    owners: Mapping[str, tuple[int, ...]]  # by module; those of a half's first have all of it

    def modules_of(self, worker: int) -> list[str]:
        return sorted(module for module, owners in self.owners.items() if worker in owners)

    def route(self, needs: Sequence[Need]) -> list[Route]:
        """Choose the encoding and the decoding worker of each of a step's micro-batches.

        A half goes to the least busy of its owners. Among equals it goes to the worker with the
        other half, since the encoder's states then need not travel.
        """
        encoder_owners = [self.owners[encoder[0]] for encoder, _ in needs]
        decoding = self._share_out([decoder[0] for _, decoder in needs], encoder_owners)
        encoding = self._share_out([encoder[0] for encoder, _ in needs], [(w,) for w in decoding])
        return list(zip(encoding, decoding, strict=True))

    def _share_out(self, modules: Sequence[str], preferred: Sequence[Sequence[int]]) -> list[int]:
        """Choose a worker for one side of each micro-batch, given a module of that half."""
        users: dict[str, list[int]] = {}
        for microbatch, module in enumerate(modules):
            users.setdefault(module, []).append(microbatch)
        chosen, load = [-1] * len(modules), [0] * self.workers
        # Modules with few owners have little choice, so they go first.
        for module in sorted(users, key=lambda name: len(self.owners[name])):
            owners = self.owners[module]
            least_busy: set[int] = set()
            for microbatch in users[module]:
                if not least_busy:
                    least = min(map(load.__getitem__, owners))
                    least_busy = {owner for owner in owners if load[owner] == least}
                worker = min(least_busy.intersection(preferred[microbatch]) or least_busy)
                chosen[microbatch] = worker
                least_busy.remove(worker)
                load[worker] += 1
        return chosen


def sample_for_routing[T](steps: Sequence[T], step_size: int, offset: int = 0) -> Sequence[T]:
    """Return an evenly spaced sample of the steps, small enough to route in a moment.

    `step_size` is the number of micro-batches in a step. Another `offset` gives another sample.
    """
    wanted = max(_FEWEST_ROUTED, _MOST_ROUTED // max(1, step_size))
    stride = max(1, len(steps) // wanted)
    return steps[offset % stride :: stride]


def busiest(routes: Sequence[Route], side: int) -> int:
    """Return the most micro-batches that any one worker runs on this side."""
    return max(Counter(route[side] for route in routes).values(), default=0)


def duration(routes: Sequence[Route]) -> int:
    """Estimate a step's time, in the units of `SIDE_COSTS`.

    It lasts as long as its busiest encoding worker, and then its busiest decoding one.
    """
    return sum(cost * busiest(routes, side) for side, cost in enumerate(SIDE_COSTS))


def waves(needs: Sequence[Need], routes: Sequence[Route]) -> list[list[int]]:
    """Split a step's packs into waves, and return each wave as a list of indices.

    A wave's packs are encoded, exchanged and decoded together, and its size is bounded, so memory
    does not grow with the step. There are at least two waves where the work allows, so that one is
    exchanged while the other is computed.

    Packs that use a module on the same side keep their order, so its gradients are added in the
    schedule's order on any number of workers.
    """
    room = min(LARGEST_WAVE, math.ceil(max(busiest(routes, 0), busiest(routes, 1)) / 2))
    filled: Counter[tuple[int, int, int]] = Counter()  # packs, by (wave, side, worker)
    latest: dict[tuple[int, int, str], int] = {}  # the last wave that uses (side, worker, module)
    by_wave: dict[int, list[int]] = {}
    for pack, (need, route) in enumerate(zip(needs, routes, strict=True)):
        uses = [(side, route[side], module) for side in (0, 1) for module in need[side]]
        wave = max(latest.get(use, 0) for use in uses)
        while any(filled[wave, side, route[side]] >= room for side in (0, 1)):
            wave += 1
        filled.update((wave, side, route[side]) for side in (0, 1))
        latest |= dict.fromkeys(uses, wave)
        by_wave.setdefault(wave, []).append(pack)
    return [by_wave[wave] for wave in sorted(by_wave)]


def place(
    needs: Sequence[Need],
    steps: Sequence[Sequence[Need]],
    sizes: Mapping[str, int],
    workers: int,
    replicas: bool,
    nodes: Sequence[str] = (),
    sharing: Mapping[str, str] | None = None,
) -> Placement:
    """Return the placement of the modules on `workers` workers.

    `needs` has everything that the run may ask for, and `steps` has the needs of the micro-batches
    in some sampled steps. `sizes` counts each module's parameters. `replicas` allows a module
    several owners, and `nodes` names each worker's machine. `sharing` says which modules are shared
    layers, as `Architecture.sharing` does.
    """
    # Without replicas, whatever shares a layer has to be placed as one.
    shared = {m: kind for m, kind in (sharing or {}).items() if replicas and kind != "language"}
    halves = {modules for need in needs for modules in need}
    units = connected({tuple(m for m in half if m not in shared) for half in halves})
    unit_of = {module: i for i, unit in enumerate(units) for module in unit}
    users: dict[str, set[int]] = {}  # the units that use each shared module
    for half in halves:
        for module in shared.keys() & half:
            users.setdefault(module, set()).add(unit_of[half[0]])
    groups = [units_of for module, units_of in sorted(users.items()) if shared[module] == "group"]
    loads, partners = _count_loads(steps, unit_of, len(units))
    memory = np.array([sum(sizes[module] for module in unit) for unit in units])
    node_of = np.unique(nodes or [""] * workers, return_inverse=True)[1]

    sample = sample_for_routing(steps, len(steps[0]))

    def timed(bundles: Bundles, owners: Owners) -> tuple[int, Placement]:
        of_unit = {
            unit: own for bundle, own in zip(bundles, owners, strict=True) for unit in bundle
        }
        by_module = {module: of_unit[unit] for module, unit in unit_of.items()}
        for module, own in sorted(users.items()):
            by_module[module] = tuple(sorted({w for unit in own for w in of_unit[unit]}))
        placement = Placement(workers, by_module)
        return sum(duration(placement.route(step)) for step in sample), placement

    best: tuple[int, Placement] | None = None
    for counts in _replica_counts(loads, workers, replicas):
        for bundles in _bundlings(groups, loads, counts, workers):
            owners = _assign_bundles(bundles, loads, counts, partners, memory, node_of)
            found = _after_swaps(bundles, owners, timed)
            if best is None or found[0] < _WORTH_REPLICAS * best[0]:
                best = found
    assert best is not None
    return best[1]


def _after_swaps(
    bundles: Bundles, owners: Owners, timed: Callable[[Bundles, Owners], tuple[int, Placement]]
) -> tuple[int, Placement]:
    """Let pairs of groups swap workers where that is faster. Return the time and the placement.

    The greedy assignment does badly with a few large bundles, and only then is this quick.
    """
    best, large = timed(bundles, owners), [i for i, bundle in enumerate(bundles) if bundle[1:]]
    for a, b in combinations(large if len(large) <= _MOST_SWAPPED else (), 2):
        if owners[a] != owners[b]:
            swapped = list(owners)
            swapped[a], swapped[b] = owners[b], owners[a]
            if (found := timed(bundles, swapped))[0] < best[0]:
                best, owners = found, swapped
    return best


def _bundlings(
    groups: Sequence[set[int]], loads: Ints, counts: Ints, workers: int
) -> Iterator[Bundles]:
    """Yield ways to bundle units that go to the same worker, the most together first.

    The first has each group whole, the next cuts groups into parts that one worker can carry, and
    the last has every unit alone. A unit with replicas is always alone.
    """
    cost = loads.sum(2) @ SIDE_COSTS
    yielded = []
    for room in (math.inf, cost.sum() / workers, -1):
        bundles: Bundles = []
        left = dict.fromkeys(range(len(loads)))
        for group in groups:
            parts: list[list[int]] = []
            for unit in sorted(u for u in group if u in left and counts[u] == 1):
                del left[unit]
                if parts and cost[[*parts[-1], unit]].sum() <= room:
                    parts[-1].append(unit)
                else:
                    parts.append([unit])
            bundles += parts
        bundles = sorted(bundles + [[unit] for unit in left])
        if bundles not in yielded:
            yielded.append(bundles)
            yield bundles


def _assign_bundles(
    bundles: Bundles,
    loads: Ints,
    counts: Ints,
    partners: list[Counter[int]],
    memory: Ints,
    node_of: Ints,
) -> Owners:
    """Assign each bundle as if it were one unit, and return its workers."""
    bundle_of = {unit: i for i, bundle in enumerate(bundles) for unit in bundle}
    joint_partners: list[Counter[int]] = [Counter() for _ in bundles]
    for unit, own in enumerate(partners):
        for partner, microbatches in own.items():
            joint_partners[bundle_of[unit]][bundle_of[partner]] += microbatches
    return _assign(
        np.stack([loads[bundle].sum(0) for bundle in bundles]),
        counts[[bundle[0] for bundle in bundles]],
        joint_partners,
        [int(memory[bundle].sum()) for bundle in bundles],
        node_of,
    )


def _count_loads(
    steps: Sequence[Sequence[Need]], unit_of: Mapping[str, int], units: int
) -> tuple[Ints, list[Counter[int]]]:
    """Count each unit's micro-batches, and return `loads` and `partners`.

    `loads` is [units, 2 sides, steps]. `partners[a][b]` is the number of micro-batches that have
    one half in unit a and the other in unit b.
    """
    loads = np.zeros((units, 2, len(steps)), np.int64)
    partners: list[Counter[int]] = [Counter() for _ in range(units)]
    for step, needs in enumerate(steps):
        for (encoder, decoder), count in Counter(needs).items():
            encoding, decoding = unit_of[encoder[0]], unit_of[decoder[0]]
            loads[encoding, 0, step] += count
            loads[decoding, 1, step] += count
            partners[encoding][decoding] += count
            partners[decoding][encoding] += count
    return loads, partners


def _replica_counts(loads: Ints, workers: int, replicas: bool) -> Iterator[Ints]:
    """Yield the numbers of owners to try, each as [units].

    The first gives every unit one owner. Later ones give more to the units that have over one
    worker's fair share of the load.
    """
    counts = np.ones(len(loads), np.int64)
    yield counts
    if not replicas:
        return
    cost = loads.sum(2) @ SIDE_COSTS
    fair = cost / cost.sum() * workers  # the workers that a unit's mean load would fill
    peak = loads.max((1, 2))
    most = np.clip(peak, 1, workers)  # more replicas could never all be busy
    # A rare language has a small mean load, but all of its micro-batches come in one step.
    per_worker = np.ceil(loads[:, 0].sum(0).mean() / workers)  # micro-batches in a mean step
    with_bursts = np.maximum(fair, peak / per_worker)
    rounded_up = (np.ceil(wish - 1e-6) for wish in (fair, with_bursts, 2 * fair, 2 * with_bursts))
    for wanted in (np.rint(fair), *rounded_up):
        candidate = np.clip(wanted.astype(np.int64), 1, most)
        if (candidate != counts).any():
            counts = candidate
            yield counts


def _assign(
    loads: Ints, counts: Ints, partners: list[Counter[int]], memory: list[int], node_of: Ints
) -> list[tuple[int, ...]]:
    """Assign each unit of modules to `counts` workers, greedily and the busiest unit first.

    A unit goes to the workers where it lengthens the steps least. Ties go to the worker that is
    least busy in the same steps, then to the one with the fewest parameters, and then to the one
    with most of the unit's partners, which saves traffic.
    """
    costs = np.array(SIDE_COSTS)[:, None]
    busy = np.zeros((len(node_of), *loads.shape[1:]), np.int64)  # [workers, 2 sides, steps]
    held = np.zeros(len(node_of), np.int64)  # parameters
    owners: list[list[int]] = [[] for _ in loads]
    cost_of_a_replica = (loads.sum(2) @ SIDE_COSTS) / counts
    for unit in np.argsort(-cost_of_a_replica, kind="stable").tolist():
        count = int(counts[unit])
        with_partners = np.zeros_like(held)
        for partner, microbatches in partners[unit].items():
            with_partners[owners[partner]] += microbatches
        load = (loads[unit] + count - 1) // count  # of the busiest replica
        step_time = (np.maximum(busy + load, busy.max(0)) * costs).sum((1, 2))
        overlap = (busy * (load * costs)).sum((1, 2))
        ranking = np.lexsort((-with_partners, held, overlap, step_time))  # the last key first
        owners[unit] = _on_fewest_nodes(ranking, count, node_of, overlap)
        for replica, worker in enumerate(owners[unit]):
            busy[worker] += (loads[unit] + count - 1 - replica) // count
            held[worker] += memory[unit]
    return [tuple(sorted(chosen)) for chosen in owners]


def _on_fewest_nodes(ranking: Ints, count: int, node_of: Ints, overlap: Ints) -> list[int]:
    """Choose `count` workers from a ranking, best first, on as few nodes as possible.

    Replicas sum whole gradients, which is the heaviest traffic, so it should stay within a node.
    """
    if count == 1:
        return [int(ranking[0])]
    nodes: dict[int, list[int]] = {}
    for worker in ranking.tolist():
        nodes.setdefault(node_of[worker], []).append(worker)
    chosen: list[int] = []
    while left := count - len(chosen):
        offers = {node: workers[:left] for node, workers in nodes.items()}
        best = min(offers, key=lambda node: (-len(offers[node]), overlap[offers[node]].sum()))
        chosen += offers[best]
        del nodes[best]
    return chosen
