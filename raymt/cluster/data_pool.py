"""Work on the shards of large corpora as Ray tasks, over all the cores of a machine or cluster."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any

from raymt.cluster.ray_startup import cluster_address, connected_ray, ray_is_running
from raymt.data.shards import Arrays, Job, Pool, run_job
from raymt.errors import RaymtError
from raymt.model.device import cores
from raymt.planning.prepare import PreparedRun, prepare
from raymt.planning.run_config import RunConfig

log = logging.getLogger(__name__)

# The bytes of text from which a file is worth starting Ray for, and worth sending to a running one.
START_FROM = 64 << 20
SEND_FROM = 8 << 20

_MOST_IN_FLIGHT = 512  # shards; the driver could not keep more workers busy
_PATIENCE = 60.0  # seconds without a result, after which the user is told


def prepare_on_ray(run: RunConfig) -> PreparedRun:
    """Prepare a run, with its large corpora spread over its cluster, or else over this machine."""
    with data_pool(cluster_address(run.config.cluster.address)) as pool:
        return prepare(run, pool)


def pool_at_hand() -> AbstractContextManager[Pool]:
    """Return a pool for commands that must work while the config's cluster is down.

    It is on a Ray job's cluster, or else on this machine. An address with :// is only a client's.
    """
    address = cluster_address(None)
    return data_pool(None if "://" in (address or "") else address)


@contextmanager
def data_pool(address: str | None = None) -> Iterator[Pool]:
    """Yield a pool on the caller's Ray, or else on the cluster at `address`, or on a private Ray.

    It joins or starts Ray only when a large text comes, and leaves it at the end of the block.
    """
    with ExitStack() as stack:
        yield _RayPool(address, stack)


class _RayPool:
    """Runs a task of one CPU for each shard. Inputs and results pass through Ray's object store."""

    def __init__(self, address: str | None, stack: ExitStack) -> None:
        self._address, self._stack = address, stack

    def takes(self, size: int) -> bool:
        if ray_is_running():
            return size >= SEND_FROM
        return size >= START_FROM and (bool(self._address) or cores() > 1)

    def map(self, job: Job, shards: Iterator[str]) -> Iterator[Arrays]:
        if not ray_is_running():
            log.info("%s Ray, to prepare the data", "Joining" if self._address else "Starting")
            self._stack.enter_context(connected_ray(self._address, cores()))
        import ray

        # Ray runs a task again if its worker or its node is lost.
        task, shared = ray.remote(run_job).options(num_cpus=1), ray.put(job)
        pending: deque[Any] = deque()
        window = done = 0
        while True:
            if done % max(1, window) == 0:  # nodes may come and go
                window = _window(int(ray.cluster_resources().get("CPU", 0)))
            room = max(0, window - len(pending))
            pending.extend(task.remote(shared, shard) for shard in islice(shards, room))
            if not pending:
                return
            yield _result(pending.popleft())
            done += 1


def _window(cpus: int) -> int:
    """Return how many shards to keep in flight. Those beyond the CPUs show an autoscaler demand."""
    return min(_MOST_IN_FLIGHT, cpus + max(4, cpus // 2))


def _result(task: Any) -> Arrays:
    """Wait for a task's result, and word a failure for the user."""
    import ray

    try:
        while not ray.wait([task], timeout=_PATIENCE)[0]:
            log.warning("Still waiting for Ray to run a shard. `ray status` shows its free CPUs.")
        result: Arrays = ray.get(task)
    except ray.exceptions.RayError as error:
        lines = str(getattr(error, "cause", None) or error).strip().splitlines()
        raise RaymtError(
            f"Ray could not prepare a shard ({type(error).__name__}: {''.join(lines[-1:])[:300]}). "
            "Check that every node has this version of raymt and enough memory, and repeat the "
            "command. The finished shards are kept."
        ) from None
    return result
