"""Run the workers as Ray Train actors. The supervisor calls `fit`, and each worker runs `work`."""

import logging
import os
import pickle
import re
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raymt.buckets.store import expect_an_answer
from raymt.buckets.uris import name_of
from raymt.cluster.attempt import Attempt, Failure, WorkerProcess
from raymt.errors import RaymtError, describe, is_disk_full
from raymt.storage.events import EventLog

if TYPE_CHECKING:
    import torch

    from raymt.training.collectives import World

_HEARTBEAT_SECONDS = 1.0
_LINGER = 2.0  # seconds for the other peers of a dead worker to report, before Ray ends them
_BACKSTOP = 300  # seconds added to torch's timeout, so the supervisor can name a stalled worker

_NCCL_SETTINGS = {
    # torch's watchdog thread would rethrow an error, which aborts the process with no message.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Its monitor thread would poll the store, and so take the GIL, every second.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_NCCL_CURE = (
    "Check the network between the nodes and NCCL_SOCKET_IFNAME, and give a container more shared "
    "memory. With NCCL_DEBUG=WARN, the workers' logs in Ray have NCCL's own messages."
)


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL must see the GPUs of a node's other workers


@dataclass
class _BackendConfig(BackendConfig):
    """A backend that sets up no process group, because `work` does that through `RayStore`.

    Ray's own torch backend would open a port on every network interface for the rendezvous.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Leave out Ray's cleaner of placement groups, a detached actor that outlives a kill.

        The supervisor and the driver remove the group in its place.
        """
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if type(one).__name__ != "PlacementGroupCleanerCallback"]


class _RelayedEvents(EventLog):
    """Passes a worker's events to the supervisor, which has the log on the driver's own disk."""

    def __init__(self, run: Path, supervisor: Any) -> None:
        super().__init__(run)
        self._supervisor = supervisor

    def append(self, line: str) -> None:
        ray.get(self._supervisor.append_event.remote(line))


def fit(attempt: Attempt, supervisor: Any) -> None:
    """Start an attempt's workers through Ray Train, and wait for them to end.

    Ray's own retries stay off, because their count never resets and they would repeat bugs too.
    """
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # one process less to start
    for name in ("ray.train", "ray.data"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    _Trainer(
        work,
        train_loop_config={"attempt": attempt, "supervisor": supervisor},
        backend_config=_BackendConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=attempt.workers,
            use_gpu="GPU" in attempt.resources,
            resources_per_worker=attempt.resources,
        ),
        run_config=ray.train.RunConfig(name=attempt.name, storage_path=str(attempt.scratch.parent)),
    ).fit()


def work(given: dict[str, Any]) -> None:
    """On each worker: join the process group, run the attempt's task, and report any failure."""
    attempt, supervisor = given["attempt"], given["supervisor"]
    rank, stop = ray.train.get_context().get_world_rank(), threading.Event()
    supervisor.set_placement_group.remote(ray.util.get_current_placement_group())
    world: World | None = None
    heartbeats = partial(_send_heartbeats, supervisor, rank, lambda: world, stop)
    threading.Thread(target=heartbeats, daemon=True).start()
    try:
        from torch import distributed

        from raymt.cluster.rendezvous import RayStore

        store = RayStore(supervisor)
        world = _join_group(attempt, rank, store)
        task = pickle.loads(attempt.task)
        if attempt.lease:
            expect_an_answer(name_of(attempt.folder))
            task = partial(task, events=_RelayedEvents(attempt.folder, supervisor))
            task = attempt.lease.fence_writes()(task)
        task(world, stop=stop)
        distributed.destroy_process_group()
    except Exception as error:
        failure = _failure(rank, error)
        ray.get(supervisor.fail.remote(rank, failure))
        if failure.secondary:
            time.sleep(_LINGER)
        raise


def _send_heartbeats(
    supervisor: Any, rank: int, joined: Callable[[], "World | None"], stop: threading.Event
) -> None:
    """Send heartbeats, and report any NCCL error, which the main thread never sees.

    The reply to a heartbeat carries the request to stop, which a network file system would delay.
    """
    node = ray.get_runtime_context().get_node_id()
    process = WorkerProcess(node, socket.gethostname(), os.getpid(), psutil.Process().create_time())
    while True:
        world = joined()
        collective_count = world.collective_count if world and world.has_started else 0
        try:
            if ray.get(supervisor.heartbeat.remote(rank, process, collective_count)):
                stop.set()
            if world and (error := _nccl_error(world.device)):
                cause = f"NCCL failed on worker {rank} ({process}) with {error}."
                supervisor.nccl_failed.remote(rank, Failure(cause, _NCCL_CURE, secondary=True))
        except ray.exceptions.ActorDiedError:
            return  # the workers go with their supervisor
        except ray.exceptions.RayError:
            pass  # a transient network fault
        time.sleep(_HEARTBEAT_SECONDS)


def _nccl_error(device: "torch.device") -> str | None:
    """Return the name of the error that torch's NCCL watchdog has seen, if any."""
    from torch import distributed

    if device.type != "cuda" or (group := distributed.group.WORLD) is None:
        return None
    error = group._get_backend(device).get_error().name
    return None if error == "SUCCESS" else error


def _join_group(attempt: Attempt, rank: int, store: Any) -> "World":
    """Set up this worker's threads and device, and join the process group over NCCL or gloo."""
    import torch
    from torch import distributed

    from raymt.model.device import keep_freed_memory
    from raymt.training.collectives import World

    torch.set_num_threads(attempt.resources["CPU"])
    keep_freed_memory()
    on_gpu = "GPU" in attempt.resources
    device = _own_gpu() if on_gpu else torch.device("cpu")
    # gloo would go by the host's name, which often stands for the loopback.
    if interface := _interface_of(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    for name, value in _NCCL_SETTINGS.items():
        os.environ.setdefault(name, value)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=attempt.workers,
        timeout=timedelta(seconds=attempt.timeout + _BACKSTOP),
    )
    return World(device, together=True, node=ray.get_runtime_context().get_node_id())


def _interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this IP address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)


def _own_gpu() -> "torch.device":
    """Select and return the GPU that Ray gave this worker, among all those that it can see."""
    import torch

    from raymt.model.device import driver_problem

    if not torch.cuda.is_available():
        problem = driver_problem() or (
            f"torch {torch.__version__} sees no GPU. Install a CUDA build of torch there, or set "
            "cluster.device=cpu."
        )
        raise RaymtError(f"On {socket.gethostname()}, {problem}")
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    device = torch.device("cuda", visible.index(str(ray.get_gpu_ids()[0])))
    torch.cuda.set_device(device)
    return device


def _failure(rank: int, error: Exception) -> Failure:
    """Describe a worker's exception, and decide whether a restart could help."""
    details = "".join(traceback.format_exception(error))
    if isinstance(error, RaymtError):
        return Failure(str(error), final=True)
    if isinstance(error, OSError):
        cause = f"Worker {rank} failed: {describe(error)}"
        return Failure(cause, details=details, final=is_disk_full(error))
    summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    secondary = bool(re.search("Connection (reset|closed)|Broken pipe|ncclRemoteError", str(error)))
    cure = _NCCL_CURE if "NCCL" in str(error) else ""
    return Failure(f"Worker {rank} failed ({summary}).", cure, details, secondary=secondary)
