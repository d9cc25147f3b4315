"""Join the searches of all requests into batches, and run them in turn on one thread.

Each request runs the ordinary text pipeline in a thread of its own, over a `BatchedEngine`. That
engine queues the sentences, and blocks until the batcher has been through all of them.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymt.config.schema import DecodeSettings
from raymt.data.vocabulary import Vocabulary
from raymt.inference.engines import Engine, Pair
from raymt.inference.search import Scored
from raymt.languages import Direction
from raymt.serving.failures import Abandoned, Refusal, describe_failure
from raymt.serving.metrics import Metrics
from raymt.storage.model_folder import SourceLengths

log = logging.getLogger(__name__)

# Source tokens times the beam. A request waits for whole batches, so they are kept short.
BATCH_TOKENS = {"cpu": 5000, "cuda": 25_000}
_SCORING_COST = 5  # a scored token counts as much as a searched one with this beam
# After a batch, its clients get a moment to send again: the least of these three.
_LINGER_FOR_EACH = 0.01  # seconds
_LINGER_SHARE = 0.5  # of the batch's time
_LONGEST_LINGER = 0.3  # seconds


class Ticket:
    """Stands for one request, so that its work can be dropped."""

    abandoned = False


class _Task(NamedTuple):
    """What all the items of a batch have in common."""

    engine: Engine
    leg: Direction
    settings: DecodeSettings | None  # None is for scoring pairs


class _Item(NamedTuple):
    cost: int
    place: int  # in its job
    content: Any  # a source, or a pair


@dataclass(eq=False)
class _Job:
    """One call of a request's thread, which waits for `done`."""

    task: _Task
    ticket: Ticket
    waiting: deque[_Item]  # shortest first
    results: dict[int, Any] = field(default_factory=dict)
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None


class Batcher:
    """The queue of sentences, and the thread that runs the model.

    Jobs take turns. The one whose turn it is decides the next batch's direction and length, and
    the jobs of that direction share the batch evenly. So a long job cannot hold up a short one.
    """

    def __init__(self, budget: int, metrics: Metrics) -> None:
        self._budget, self._metrics = budget, metrics
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def run(self, task: _Task, contents: Sequence[Any], ticket: Ticket) -> list[Any]:
        """Queue sources to search or pairs to score, and wait for their results."""
        if not contents:
            return []
        items = (_Item(_cost(task, own), place, own) for place, own in enumerate(contents))
        job = _Job(task, ticket, deque(sorted(items)))
        with self._changed:
            if ticket.abandoned or self._closed:
                raise Abandoned
            self._jobs.append(job)
            self._changed.notify()
        job.done.wait()
        if job.error:
            raise job.error
        return [job.results[place] for place in range(len(contents))]

    def abandon(self, ticket: Ticket) -> None:
        """Drop a request's queued sentences, and make its thread raise `Abandoned`."""
        with self._changed:
            ticket.abandoned = True
            for job in [job for job in self._jobs if job.ticket is ticket]:
                self._finish(job, Abandoned())

    def close(self) -> None:
        """Abandon every job, and wait for the batch that is running."""
        with self._changed:
            self._closed = True
            for job in list(self._jobs):
                self._finish(job, Abandoned())
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._serve_a_batch():
            pass

    def _serve_a_batch(self) -> bool:
        """Wait for work, and run one batch. Return False once the batcher is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if self._closed:
                return False
            task, batch = self._jobs[0].task, self._take_batch()
        started, error = time.monotonic(), None
        try:
            results = self._compute(task, [item.content for _, item in batch])
            for (job, item), result in zip(batch, results, strict=True):
                job.results[item.place] = result
        except Exception as failure:  # as when memory runs out; the next batch may well succeed
            log.error("A batch failed. %s", describe_failure(failure))
            error = "The model failed on this request. Try again, or look at the server's log."
        with self._changed:
            served = [job for job in dict.fromkeys(j for j, _ in batch) if not job.done.is_set()]
            expected = len(self._jobs)
            for job in served:
                if error or not job.waiting:
                    self._finish(job, Refusal(500, error) if error else None)
                else:  # to the back of the queue
                    self._jobs.remove(job)
                    self._jobs.append(job)
            took = time.monotonic() - started
            linger = min(_LINGER_FOR_EACH * len(served), _LINGER_SHARE * took, _LONGEST_LINGER)
            self._changed.wait_for(lambda: self._is_worth_starting(task, expected), linger)
        return True

    def _is_worth_starting(self, last: _Task, expected: int) -> bool:
        """Return whether to stop waiting for the clients that have just been answered.

        Without that wait, the first of them to send again would get a batch to itself.
        """
        if self._closed or len(self._jobs) >= expected:
            return True
        if any(job.task != last for job in self._jobs):
            return True
        return sum(item.cost for job in self._jobs for item in job.waiting) >= self._budget

    def _take_batch(self) -> list[tuple[_Job, _Item]]:
        """Take one item of each job in turn, those nearest in length to the first job's first."""
        first = self._jobs[0]
        anchor = first.waiting[0].cost
        jobs = [job for job in self._jobs if job.task == first.task]
        batch: list[tuple[_Job, _Item]] = []
        room = max(self._budget, anchor)
        while jobs := [job for job in jobs if job.waiting and job.waiting[0].cost <= room]:
            for job in sorted(jobs, key=lambda job: abs(job.waiting[0].cost - anchor)):
                if job.waiting[0].cost <= room:
                    batch.append((job, job.waiting.popleft()))
                    room -= batch[-1][1].cost
        return batch

    def _compute(self, task: _Task, contents: list[Any]) -> Sequence[Any]:
        if task.settings is None:
            return task.engine.score(task.leg, contents)
        self._metrics.batches.observe(len(contents))
        self._metrics.searched.labels(*task.leg).inc(len(contents))
        return task.engine.search(task.leg, contents, task.settings)

    def _finish(self, job: _Job, error: Exception | None) -> None:
        self._jobs.remove(job)
        job.error = error
        job.done.set()


def _cost(task: _Task, content: Any) -> int:
    if task.settings is None:
        return (max(map(len, content)) + 1) * _SCORING_COST
    return (len(content) + 1) * task.settings.beam


class BatchedEngine:
    """One request's view of an engine. Its searches go through the batcher."""

    def __init__(self, engine: Engine, batcher: Batcher, ticket: Ticket) -> None:
        self._engine, self._batcher, self._ticket = engine, batcher, ticket
        self.languages, self.decode = engine.languages, engine.decode

    def check_wanted(self) -> None:
        """Raise `Abandoned` if nobody waits for the request any more, as a search does."""
        if self._ticket.abandoned:
            raise Abandoned

    @property
    def directions(self) -> Sequence[Direction]:
        return self._engine.directions

    def in_domain(self, domain: str | None) -> "BatchedEngine":
        return BatchedEngine(self._engine.in_domain(domain), self._batcher, self._ticket)

    def legs(self, direction: Direction, via: str | None) -> list[Direction]:
        return self._engine.legs(direction, via)

    def vocabularies(self, leg: Direction) -> tuple[Vocabulary, Vocabulary]:
        return self._engine.vocabularies(leg)

    def lengths(self, language: str) -> SourceLengths:
        return self._engine.lengths(language)

    def knows_stand_ins(self, leg: Direction) -> bool:
        return self._engine.knows_stand_ins(leg)

    def search(
        self, leg: Direction, sources: Sequence[Sequence[int]], settings: DecodeSettings
    ) -> list[list[Scored]]:
        return self._batcher.run(_Task(self._engine, leg, settings), sources, self._ticket)

    def score(self, leg: Direction, pairs: Sequence[Pair]) -> list[list[float]]:
        return self._batcher.run(_Task(self._engine, leg, None), pairs, self._ticket)
