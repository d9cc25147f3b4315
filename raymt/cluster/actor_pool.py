"""Map a stream of chunks over Ray actors, in order, in bounded memory, and through their deaths.

Ray's own `ActorPool` and actor restarts tie a chunk to its actor, so both wait for ever once that
actor's node is gone and no other has room. Here the chunk goes to whichever worker is free.
"""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raymt.errors import RaymtError, describe

log = logging.getLogger(__name__)


SETTLING = 3.0  # seconds in which a cluster grants what it has free

_AHEAD = 4  # chunks for each worker that may be read but not yet given back
_TRIES = 4  # of one chunk, or of starting one worker
_POLL = 0.2  # seconds


class PoolActor:
    """Holds one worker's function, such as a translator with its model."""

    def start(self, create: Callable[[], Callable[[Any], Any]]) -> None:
        with _naming_the_node():
            self._function = create()

    def run(self, chunk: Any) -> Any:
        with _naming_the_node():
            return self._function(chunk)

    def answer(self) -> None:
        """Show that the actor is alive."""


@contextmanager
def _naming_the_node() -> Iterator[None]:
    try:
        yield
    except (RaymtError, OSError) as error:
        node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        problem = describe(error) if isinstance(error, OSError) else error
        raise RaymtError(f"On the node {node}: {problem}") from None


@dataclass
class _Task:
    chunk: Any
    tries: int = 0
    is_running: bool = False
    is_done: bool = False
    result: Any = None


@dataclass(eq=False)
class _Worker:
    """Room for one actor. It is idle if it has no call, and at work if it has a task."""

    group: Any
    actor: Any = None
    call: Any = None
    task: _Task | None = None
    starts: int = 0  # since it last started well


class ActorPool[T, R]:
    """`count` actors on the connected Ray, each of which calls `create` once to get its function.

    Each has a placement group of its own, so that an autoscaler sees what is missing, and a lost
    node takes only its own workers. `wait` is the seconds to wait for room.
    """

    def __init__(
        self,
        create: Callable[[], Callable[[T], R]],
        count: int,
        resources: dict[str, int],
        wait: float,
    ) -> None:
        self._create, self._resources, self._wait = ray.put(create), resources, wait
        self._workers = [_Worker(placement_group([resources])) for _ in range(count)]
        self._has_started = False
        self._short_since: float | None = None
        self._told = False

    def map(self, chunks: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Yield each chunk with its result, in order. Messages name a chunk by its `str`.

        All workers must start before any gets a chunk. After that, one is enough to go on.
        """
        while not self._has_room():
            time.sleep(_POLL)
        for worker in self._workers:
            self._start(worker)
        while any(worker.call for worker in self._workers):
            self._collect()
        self._has_started = True

        unread = map(_Task, chunks)
        tasks: deque[_Task] = deque()
        while True:
            while tasks and tasks[0].is_done:
                task = tasks.popleft()
                yield task.chunk, task.result
            self._hand_out(tasks, unread)
            if not tasks and not all(worker.call for worker in self._workers):
                return  # an idle worker found nothing to read
            self._collect()

    def close(self) -> None:
        """End the actors and free their room. Disconnecting from Ray does that too."""
        for worker in self._workers:
            remove_placement_group(worker.group)

    def _start(self, worker: _Worker) -> None:
        options = {
            "num_cpus": self._resources["CPU"],
            "num_gpus": self._resources.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(worker.group),
        }
        worker.actor = ray.remote(PoolActor).options(**options).remote()
        worker.call = worker.actor.start.remote(self._create)
        worker.starts += 1

    def _hand_out(self, tasks: deque[_Task], unread: Iterator[_Task]) -> None:
        """Give each idle worker the earliest chunk that has none, reading more if need be."""
        for worker in (worker for worker in self._workers if not worker.call):
            task = next((own for own in tasks if not (own.is_running or own.is_done)), None)
            if not task:
                if len(tasks) >= _AHEAD * len(self._workers) or not (task := next(unread, None)):
                    return
                tasks.append(task)
            task.is_running, task.tries = True, task.tries + 1
            worker.task, worker.call = task, worker.actor.run.remote(task.chunk)

    def _collect(self) -> None:
        """Wait briefly for a call to end, and take its result or deal with its failure."""
        busy = {worker.call: worker for worker in self._workers if worker.call}
        ended, _ = ray.wait(list(busy), timeout=_POLL)
        if not ended:
            self._has_room()
            return
        worker = busy[ended[0]]
        task, worker.task, worker.call = worker.task, None, None
        try:
            result = ray.get(ended[0])
        except ray.exceptions.RayError as error:
            self._recover(worker, task, error)
            return
        worker.starts, self._short_since = 0, None
        if task:
            task.is_running, task.is_done, task.result = False, True, result

    def _recover(self, worker: _Worker, task: _Task | None, error: Exception) -> None:
        """Replace a dead worker, and put its chunk back. Raise if trying again would not help."""
        died = not isinstance(error, ray.exceptions.RayTaskError)
        ray.kill(worker.actor)
        if died and (task.tries if task else worker.starts) < _TRIES:
            if task:
                task.is_running = False
                log.warning("A worker died, so %s will be done again.", task.chunk)
            self._start(worker)
            # Idle workers may have died with it, and must not use up the chunk's tries.
            for idle in (other for other in self._workers if not other.call):
                idle.call = idle.actor.answer.remote()
            return
        failure = _failure(error, task)
        if task or not self._has_started or len(self._workers) == 1:
            raise failure from None
        self._workers.remove(worker)
        remove_placement_group(worker.group)
        log.warning("A worker cannot be replaced, so %d go on. %s", len(self._workers), failure)

    def _has_room(self) -> bool:
        """Return whether enough workers have a node, and raise if too few have had for too long."""
        if self._has_started and any(worker.task for worker in self._workers):
            return True
        needed = 1 if self._has_started else len(self._workers)
        granted = sum(placement_group_table(w.group)["state"] == "CREATED" for w in self._workers)
        if granted >= needed:
            self._short_since, self._told = None, False
            return True
        self._short_since = self._short_since or time.monotonic()
        waited = time.monotonic() - self._short_since
        if waited > max(SETTLING, self._wait):
            raise self._no_room(granted)
        if waited > SETTLING and not self._told:
            self._told = True
            log.info("Waiting up to %g s for room for %d worker(s)", self._wait, needed)
        return False

    def _no_room(self, granted: int) -> RaymtError:
        each = " and ".join(f"{count} {name}" for name, count in self._resources.items())
        present = ray.cluster_resources()
        total = " and ".join(f"{present.get(name, 0):g} {name}" for name in self._resources)
        on_cpus = ", give --device cpu" if "GPU" in self._resources else ""
        return RaymtError(
            f"After {self._wait:g} s the cluster has room for {granted} of {len(self._workers)} "
            f"worker(s) of {each} each; it has {total} in all. Lower --workers{on_cpus}, or raise "
            "--wait to let an autoscaler add nodes."
        )


def _failure(error: Exception, task: _Task | None) -> RaymtError:
    """Word a worker's exception, or its last death, without Ray's traceback."""
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
    if isinstance(cause, RaymtError):
        return RaymtError(str(cause))
    reason = repr(cause) if cause else str(error).strip().splitlines()[-1].rstrip(".")
    if not task:
        return RaymtError(
            f"A worker could not start ({reason}). Check that every node has the same version of "
            "raymt, and enough memory for its workers."
        )
    what = "failed" if cause else f"died {_TRIES} times"
    return RaymtError(
        f"A worker {what} on {task.chunk} ({reason}). If it ran out of memory, lower --workers or "
        "use larger nodes. Ray's logs on its node have the details."
    )
