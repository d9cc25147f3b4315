"""Launch the workers: in this process for a single local worker, and otherwise on Ray Train."""

import gc
import logging
import operator
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType

import torch

from raymt.cluster.checks.preflight import check_nodes, is_local
from raymt.cluster.ray_startup import cluster_address, connected_ray
from raymt.config.schema import ClusterSettings, Config
from raymt.evaluation.evaluator import Runner
from raymt.evaluation.scores import bleu
from raymt.model.device import choose_device, cores, keep_freed_memory, usable_gpus
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.trainer import train

log = logging.getLogger(__name__)


def launch(plan: TrainPlan, config: Config) -> None:
    """Train a plan, and return when the workers have finished, or have saved and stopped."""
    cluster = config.cluster
    local, threads = is_local(cluster), worker_threads(cluster)
    if local and cluster.workers * threads > cores():
        log.warning(
            "%d workers of %d thread(s) outnumber this machine's %d cores, so training will be "
            "slow. Lower cluster.workers or cluster.threads.",
            *(cluster.workers, threads, cores()),
        )
    if cluster.kernels == "deepspeed":
        log.info("Loading DeepSpeed, which takes a minute or two to build the first time")
    if local and cluster.workers == 1:
        device = choose_device(cluster.device)
        with _stop_on_signal() as stop, using_threads(threads):
            keep_freed_memory()
            train(plan, World(device), bleu, stop)
        gc.collect()  # free the modules before scoring loads the model
        return
    with ray_for_workers(cluster) as resources, _stop_on_signal() as stop:
        from raymt.cluster.restarts import train_on_ray

        check = partial(check_nodes, config, resources, again=True)
        train_on_ray(plan, cluster, resources, check, stop)


def worker_threads(cluster: ClusterSettings) -> int:
    """Return `cluster.threads`, or else a worker's share of this machine, or 1 on a cluster."""
    return cluster.threads or (max(1, cores() // cluster.workers) if is_local(cluster) else 1)


@contextmanager
def ray_for_workers(cluster: ClusterSettings) -> Iterator[dict[str, int]]:
    """Join the cluster or start a private Ray, and yield one worker's resources on it."""
    threads = worker_threads(cluster)
    gpus = usable_gpus(cluster.device) if is_local(cluster) else 0
    with connected_ray(cluster_address(cluster.address), cluster.workers * threads, gpus):
        # Ray reads its settings on import.
        from raymt.cluster.resources import worker_resources

        yield worker_resources(cluster, threads)


def scoring_runner(cluster: ClusterSettings) -> AbstractContextManager[Runner]:
    """Return what runs the final translations: a cluster's GPU worker, or else this process."""
    if not is_local(cluster):
        from raymt.cluster.resources import gpu_worker, worker_resources

        if "GPU" in (resources := worker_resources(cluster, worker_threads(cluster))):
            return gpu_worker(resources, cluster.wait)
    return nullcontext(operator.call)


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """Set the number of torch's CPU threads for a block."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C or SIGTERM sets, to ask the workers to save and stop.

    A later Ctrl-C stops at once. A second SIGTERM changes nothing, since schedulers and wrappers
    often send several.
    """
    stop = threading.Event()

    def handle(number: int, _frame: FrameType | None) -> None:
        if not stop.is_set():
            stop.set()
            log.info("Saving a checkpoint before stopping. Press Ctrl-C again to stop at once.")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, handle) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
