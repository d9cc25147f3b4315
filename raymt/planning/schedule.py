"""The schedule: which micro-batches make up each step, and its learning rate.

It is a pure function of the step's number, and knows nothing of workers. So every worker computes
it alone, and a resumed run needs no sampler state. In place of random sampling, tasks take turns in
a weighted round robin, and so do the corpora within a task.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from raymt.config.schema import TrainSettings
from raymt.planning.tasks import Phase, Task
from raymt.storage.run_folder import Rewarm

# With train.bridge=auto, a short pivot phase ends a run that is long enough to write useful data.
_AUTO_PIVOT_SHARE = 0.15
_FEWEST_STEPS_TO_PIVOT = 500

_RESOLUTION = 60  # the fewest turns in a cycle's period for an item of mean weight
_LONGEST_PERIOD = 2_000_000  # turns
_REWARM_SHARE = 0.1  # of the added steps, for a run that had no warm-up


class Cycle:
    """A weighted round robin: an endless order in which items occur as often as their weights say.

    Any position can be looked up directly. Equal weights give the items in their own order, over
    and over.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # An item's quota is its number of turns in a period. The lightest should get about ten.
        relative = np.array(weights, float) / np.mean(weights)
        fine_enough = min(math.ceil(10 / relative.min()), _LONGEST_PERIOD // len(relative))
        quotas = np.maximum(1, np.rint(relative * max(_RESOLUTION, fine_enough))).astype(np.int64)
        self._quotas = quotas // np.gcd.reduce(quotas)
        # Space each item's turns evenly over the period, each item a little after the one before.
        items = np.repeat(np.arange(len(quotas)), self._quotas)
        turns = np.arange(len(items)) - (self._quotas.cumsum() - self._quotas)[items]
        times = (turns + (items + 0.5) / len(quotas)) / self._quotas[items]
        order = times.argsort(kind="stable")
        self._items, self._turns = items[order], turns[order]

    def at(self, position: int) -> tuple[int, int]:
        """Return the item at a position, and how many turns it has had before."""
        periods, place = divmod(position, len(self._items))
        item = int(self._items[place])
        return item, periods * int(self._quotas[item]) + int(self._turns[place])

    def turns_before(self, position: int) -> list[int]:
        """Return how many turns each item has had before a position."""
        periods, place = divmod(position, len(self._items))
        partial = np.bincount(self._items[:place], minlength=len(self._quotas))
        return list(map(int, periods * self._quotas + partial))

    def first_positions(self) -> list[int]:
        """Return the position of each item's first turn."""
        return list(map(int, np.unique(self._items, return_index=True)[1]))


@dataclass(frozen=True)
class MicroBatch:
    """The address of one batch of one task. `data.batching.BatchStream` has its sentences."""

    task: Task
    corpus: str  # its key
    number: int  # in the corpus's endless stream of batches
    weight: float  # of the task's loss


@dataclass(frozen=True)
class _Lane:
    """A group of tasks that take turns, at `rate` turns to a step. Each step draws on all lanes."""

    tasks: Sequence[Task]
    cycle: Cycle
    rate: Fraction
    weighted: bool = False  # all tasks get equal turns, so their shares weigh the losses instead

    def turns(self, step: int) -> Iterator[tuple[Task, int, float]]:
        """Yield each of a step's tasks, with its number of earlier turns and its loss weight."""
        total_share = sum(task.share for task in self.tasks) if self.weighted else 0
        mean_share = total_share / len(self.tasks)
        for position in range(int(step * self.rate), int((step + 1) * self.rate)):
            item, turn = self.cycle.at(position)
            task = self.tasks[item]
            yield task, turn, task.share / mean_share if self.weighted else 1.0


@lru_cache(8)
def _task_cycle(shares: tuple[float, ...]) -> Cycle:
    """Build a cycle of tasks. It is cached, since all back-translation phases have the same."""
    return Cycle(shares)


def _lane(tasks: Sequence[Task], rate: Fraction | int) -> _Lane:
    return _Lane(tasks, _task_cycle(tuple(task.share for task in tasks)), Fraction(rate))


def _sequential(tasks: Sequence[Task]) -> list[_Lane]:
    """Train one task in each update. This is Algorithm 1 of Escolano et al."""
    return [_lane(tasks, 1)]


def _rounds(tasks: Sequence[Task]) -> list[_Lane]:
    """Train as many supervised directions in each update as there are languages.

    Other tasks come on top in a lane of their own, so a bridge changes nothing in which parallel
    batches a step has.
    """
    supervised = [task for task in tasks if task.kind == "supervised"]
    others = [task for task in tasks if task.kind != "supervised"]
    width = min(len(supervised), len({code for task in supervised for code in task.direction}))
    if not others:
        return [_lane(supervised, width)]
    ratio = sum(task.share for task in others) / sum(task.share for task in supervised)
    return [
        _lane(supervised, width),
        _lane(others, Fraction(width * ratio).limit_denominator(1000)),
    ]


def _all_tasks(tasks: Sequence[Task]) -> list[_Lane]:
    """Train every task in every update."""
    return [_Lane(tasks, Cycle([1.0] * len(tasks)), Fraction(len(tasks)), weighted=True)]


# By the value of train.schedule. Each turns a phase's tasks into lanes.
_SCHEDULES = {"sequential": _sequential, "rounds": _rounds, "all": _all_tasks}


@lru_cache(4096)
def _corpus_cycle(shares: tuple[float, ...]) -> Cycle:
    return Cycle(shares)


def _corpora_of(task: Task) -> Cycle:
    """Return the cycle in which a task's corpora take turns. Tasks with one all share it."""
    if len(task.corpora) <= 1:
        return _corpus_cycle((1.0,))
    return _corpus_cycle(tuple(share for _, share in task.corpora))


class Schedule:
    """The micro-batches of every step of a run. Steps are counted from 0 here.

    The seed plays no part. It acts only on the order of batches within each corpus.
    """

    def __init__(self, phases: Sequence[Phase], settings: TrainSettings) -> None:
        # A run that is ended early may not reach all the phases that were planned for it.
        self.phases = phases = [phase for phase in phases if phase.start < settings.steps]
        self.steps = settings.steps
        self._accumulate = settings.accumulate
        self._starts = [phase.start for phase in phases]
        self._lanes = [_SCHEDULES[settings.schedule](phase.tasks) for phase in phases]
        # Each corpus carries on in a new phase from where it was. For each phase, this has the
        # batches that earlier phases took from its corpora.
        self._used_before: list[dict[str, int]] = []
        self._total: Counter[str] = Counter()
        ends = [*self._starts[1:], self.steps]
        for index, (phase, end) in enumerate(zip(phases, ends, strict=True)):
            batches = self.batches_in(index, end - phase.start)
            self._used_before.append({corpus: self._total[corpus] for corpus in batches})
            self._total.update(batches)

    def phase_at(self, step: int) -> Phase:
        return self.phases[self._phase_index(step)]

    def microbatches(self, step: int) -> list[MicroBatch]:
        index = self._phase_index(step)
        found = []
        for lane in self._lanes[index]:
            for task, turn, weight in lane.turns(step - self._starts[index]):
                for nth in range(turn * self._accumulate, (turn + 1) * self._accumulate):
                    item, number = _corpora_of(task).at(nth)
                    corpus = task.corpora[item][0]
                    number += self._used_before[index][corpus]
                    found.append(MicroBatch(task, corpus, number, weight))
        return found

    def tasks_in(self, step: int) -> list[Task]:
        """Return a step's tasks, one for each turn of `train.accumulate` micro-batches."""
        index = self._phase_index(step)
        turns = (lane.turns(step - self._starts[index]) for lane in self._lanes[index])
        return [task for turn in turns for task, _, _ in turn]

    def batches_in(self, phase: int, steps: int) -> Counter[str]:
        """Return how many batches each corpus gives to the first `steps` steps of a phase."""
        counts: Counter[str] = Counter()
        for lane in self._lanes[phase]:
            turns = lane.cycle.turns_before(int(steps * lane.rate))
            for task, count in zip(lane.tasks, turns, strict=True):
                batches = _corpora_of(task).turns_before(count * self._accumulate)
                counts.update({key: n for (key, _), n in zip(task.corpora, batches, strict=True)})
        return counts

    def batches(self) -> Counter[str]:
        """Return how many batches each corpus gives to the whole run."""
        return +self._total  # a copy, without zeros

    def first_steps(self) -> Iterator[tuple[Task, int]]:
        """Yield each task that gets a turn in a phase, with the step of its first turn there."""
        ends = [*self._starts[1:], self.steps]
        for start, end, lanes in zip(self._starts, ends, self._lanes, strict=True):
            for lane in filter(lambda lane: lane.rate, lanes):
                for task, position in zip(lane.tasks, lane.cycle.first_positions(), strict=True):
                    if (step := start + math.ceil((position + 1) / lane.rate) - 1) < end:
                        yield task, step

    def sample_steps(self) -> list[int]:
        """Return a few stretches of steps from all over the run, to stand for it in planning."""
        runs, length = 4, 24
        starts = [self.steps * k // runs for k in range(runs)]
        return sorted(
            {s for start in starts for s in range(start, min(start + length, self.steps))}
        )

    def _phase_index(self, step: int) -> int:
        return bisect_right(self._starts, step) - 1


def learning_rate(settings: TrainSettings, step: int, rewarm: Rewarm | None = None) -> float:
    """Return the rate of a step, counted from 0. Linear decay covers the second half of the run.

    After a `rewarm`, the rate climbs from where it was, no faster than in the first warm-up.
    """
    done = step + 1
    factor = min(1.0, done / settings.warmup) if settings.warmup else 1.0
    if settings.decay == "inverse_sqrt":
        factor = min(factor, (max(1, settings.warmup) / done) ** 0.5)
    elif settings.decay == "linear":
        factor = min(factor, 2 * (settings.steps - step) / settings.steps)
    if rewarm:
        length = max(1, settings.warmup or _REWARM_SHARE * (settings.steps - rewarm.step))
        factor = min(factor, rewarm.factor + max(0, done - rewarm.step) / length)
    return settings.learning_rate * factor


def pivot_start(settings: TrainSettings) -> int:
    """Return the step at which a pivot phase starts, with at least one step on each side."""
    share = _AUTO_PIVOT_SHARE if settings.bridge == "auto" else settings.pivot_share
    return min(settings.steps - 1, max(1, round(settings.steps * (1 - share))))


def may_pivot(settings: TrainSettings) -> bool:
    """Return whether a run of this bridge and length can have a pivot phase."""
    is_long = settings.steps >= _FEWEST_STEPS_TO_PIVOT
    return settings.bridge == "pivot" or (settings.bridge == "auto" and is_long)


def rewarm_for(
    old: TrainSettings, new: TrainSettings, saved: int, earlier: Rewarm | None
) -> Rewarm | None:
    """Return the second warm-up that a run needs when train.steps grows, if it needs one.

    A longer run decays later, so its rate at the `saved` step may be higher than the one that the
    run had reached. The rewarm keeps it from jumping. `earlier` is that of an earlier change.
    """
    if new.steps <= old.steps or not saved:
        return earlier
    last = learning_rate(old, saved - 1, earlier)
    jumps = learning_rate(new, saved - 1) > last
    return Rewarm(saved, last / old.learning_rate) if jumps else None
