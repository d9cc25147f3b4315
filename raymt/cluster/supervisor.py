"""The supervisor: a Ray actor that starts one attempt's workers, watches them and ends them.

It also holds the keys of their rendezvous, and it outlives the driver. `ray job stop` kills the
driver after three seconds, which is too soon for a save. The supervisor then takes over the run
folder's lock, has the workers save, and exits.
"""

import math
import os
import shutil
import threading
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymt.cluster.attempt import Attempt, Failure, WorkerProcess
from raymt.cluster.heartbeat import Heartbeats
from raymt.errors import MEMORY_CURE
from raymt.storage.bucket_run import keeping, sending_logs
from raymt.storage.events import EventLog
from raymt.storage.run_folder import inherit_lock

_LOST = f"The system kills workers that exhaust its memory. If so: {MEMORY_CURE}"
_NCCL_GRACE = 8.0  # seconds after an NCCL error, in which a worker that caused it falls silent


def run_attempt(attempt: Attempt, stop: threading.Event) -> Failure | None:
    """In the driver: run an attempt under a new supervisor, and return its failure, if any."""
    here = _on_node(ray.get_runtime_context().get_node_id())
    supervisor = (
        ray.remote(Supervisor)
        .options(num_cpus=0, max_concurrency=10, lifetime="detached", scheduling_strategy=here)
        .remote(attempt, os.getpid(), psutil.Process().create_time())
    )
    group = supervisor.placement_group.remote()
    try:
        outcome = supervisor.outcome.remote()
        while not ray.wait([outcome], timeout=0.2)[0]:
            if stop.is_set():
                supervisor.stop.remote()
        failure: Failure | None = ray.get(outcome)
    except ray.exceptions.RayError as error:
        failure = Failure("The workers' supervisor was lost.", _LOST, str(error))
    finally:
        with suppress(ray.exceptions.RayError):  # there is no group if no worker started
            ray.util.remove_placement_group(ray.get(group, timeout=0))
        ray.kill(supervisor)
    return failure


class Supervisor:
    """The actor. The driver and the workers call its public methods through Ray.

    Three threads run Ray Train, watch the heartbeats, and watch the driver.
    """

    def __init__(self, attempt: Attempt, driver_pid: int, created: float) -> None:
        self._attempt, self._self = attempt, ray.get_runtime_context().current_actor
        self._driver = driver_pid, created
        self._heartbeats = Heartbeats(attempt.workers, attempt.timeout, time.monotonic())
        self._reported: dict[int, Failure] = {}
        self._keys: dict[str, bytes] = {}
        self._adding = threading.Lock()
        self._nccl_deadline = math.inf
        self._group: Future[Any] = Future()
        self._stopping = False
        self._outcome: list[Failure | None] = []  # only the first entry counts
        self._ended = threading.Event()
        for task in (self._fit, self._watch_workers, self._outlive_driver):
            threading.Thread(target=task, daemon=True).start()

    def set_placement_group(self, group: Any) -> None:
        """Note the workers' placement group, whose resources must be freed with them."""
        with suppress(InvalidStateError):  # every worker calls this
            self._group.set_result(group)

    def placement_group(self) -> Any:
        return self._group.result()

    def heartbeat(self, rank: int, process: WorkerProcess, collective_count: int) -> bool:
        """Record a worker's heartbeat, and return whether the worker should save and stop."""
        self._heartbeats.hear(rank, process, collective_count, time.monotonic())
        return self._stopping

    def fail(self, rank: int, failure: Failure) -> None:
        """Record a worker's exception. One that a restart cannot mend ends the attempt at once."""
        self._reported[rank] = failure
        if failure.final:
            self._end(failure)

    def nccl_failed(self, rank: int, failure: Failure) -> None:
        """Record an error that leaves a worker hanging on its GPU, for `_watch_workers` to end."""
        self._reported.setdefault(rank, failure)
        self._nccl_deadline = min(self._nccl_deadline, time.monotonic() + _NCCL_GRACE)

    def append_event(self, line: str) -> None:
        EventLog(self._attempt.folder).append(line)

    def set_key(self, key: str, value: bytes) -> None:
        self._keys[key] = value

    def add_to_key(self, key: str, amount: int) -> int:
        with self._adding:
            self._keys[key] = b"%d" % (total := int(self._keys.get(key, 0)) + amount)
        return total

    def read_keys(self, keys: list[str]) -> list[bytes | None]:
        return [self._keys.get(key) for key in keys]

    def stop(self) -> None:
        """Ask the workers to save and stop, at their next heartbeat."""
        self._stopping = True

    def outcome(self) -> Failure | None:
        """Wait for the attempt to end, and return its failure, if any."""
        self._ended.wait()
        return self._outcome[0]

    def _end(self, failure: Failure | None) -> None:
        self._outcome.append(failure)
        self._ended.set()

    def _fit(self) -> None:
        try:
            from raymt.cluster.ray_train import fit  # slow to import, and the driver needs none

            fit(self._attempt, self._self)
        except Exception as error:
            self._end(self._explain(error))
        else:
            self._end(None)

    def _explain(self, error: Any) -> Failure:
        """Find the root cause of Ray Train's error among the failures that workers reported.

        A worker that failed and reported nothing was killed. Its peers see only a broken
        connection.
        """
        details, reported = "".join(traceback.format_exception(error)), dict(self._reported)
        if own := [failure for failure in reported.values() if not failure.secondary]:
            return own[0]
        lost = getattr(error, "worker_failures", {}).keys() - reported.keys()
        if reported and not lost:
            lost = set(range(self._attempt.workers)) - reported.keys()
        if not lost:
            return next(
                iter(reported.values()), Failure("Ray could not run the workers.", "", details)
            )
        names = self._heartbeats.describe(sorted(lost))
        if "running low on memory" in details:  # Ray's memory monitor
            return Failure(f"{names} ran out of memory. {MEMORY_CURE}", "", details, final=True)
        return Failure(f"{names} died.", _LOST, details)

    def _explain_nccl(self, now: float) -> Failure:
        """Blame a worker's own failure, or else a silent worker, or else NCCL itself."""
        reported = dict(self._reported)
        first = min(reported.values(), key=lambda failure: failure.secondary)
        lost = [rank for rank in self._heartbeats.silent(now) if rank not in reported]
        if lost and first.secondary:
            return Failure(f"{self._heartbeats.describe(lost)} died.", _LOST, first.cause)
        return first

    def _end_by_killing(self, ranks: Iterable[int], failure: Failure) -> None:
        """Kill these workers and end the attempt. A frozen one ignores Ray's request to exit."""
        self._outcome.append(failure)
        kills = [
            ray.remote(_kill)
            .options(num_cpus=0, scheduling_strategy=_on_node(worker.node))
            .remote(worker)
            for worker in filter(None, map(self._heartbeats.process, ranks))
        ]
        if kills:
            ray.wait(kills, num_returns=len(kills), timeout=15)
        self._ended.set()

    def _watch_workers(self) -> None:
        """End the attempt if the workers stall, or hang after an NCCL error.

        This touches no file, since a file system that hangs is one cause of a stall.
        """
        while not self._ended.wait(0.2):
            if (now := time.monotonic()) > self._nccl_deadline:
                self._end_by_killing(range(self._attempt.workers), self._explain_nccl(now))
            elif ranks := self._heartbeats.stalled(now):
                cause = (
                    f"{self._heartbeats.describe(ranks)} stalled for {self._attempt.timeout:g} s."
                )
                cure = "If a step or a save needs longer, raise cluster.timeout."
                self._end_by_killing(ranks, Failure(cause, cure))

    def _outlive_driver(self) -> None:
        """If the driver dies, take over its lock, have the workers save, clean up and exit.

        This also ends the attempt if the run folder is deleted.
        """
        lock, lease, duties = None, self._attempt.lease, ExitStack()
        while not (lock and self._ended.is_set()):
            time.sleep(0.1)
            try:
                self._attempt.folder.stat()
                # A free lock alone proves nothing where `flock` grants every request.
                if not lock and not _live_process(*self._driver):
                    lock = inherit_lock(self._attempt.folder)
                    if lock and lease:
                        duties.enter_context(keeping(lease))
                        duties.enter_context(sending_logs(lease))
            except FileNotFoundError:
                self._end(Failure(f"{self._attempt.folder} has been removed.", final=True))
                time.sleep(5)  # so that a driver can fetch the outcome
                break
            except OSError:
                continue  # a transient fault of the file system
            self._stopping |= lock is not None
        duties.close()
        shutil.rmtree(self._attempt.scratch, ignore_errors=True)
        with suppress(OSError):
            self._attempt.scratch.parent.rmdir()
        with suppress(TimeoutError, ray.exceptions.RayError):
            ray.util.remove_placement_group(self._group.result(timeout=0))
        os._exit(0)


def _on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _live_process(pid: int, created: float) -> psutil.Process | None:
    """Return this node's process with that pid and creation time, if it is still running."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() == created and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _kill(worker: WorkerProcess) -> None:
    with suppress(psutil.Error):
        if process := _live_process(worker.pid, worker.created):
            process.kill()
