"""Ask a Ray cluster for what a run needs: room for workers, shared folders, and a GPU to score."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymt.buckets import transfers
from raymt.buckets.store import expect_an_answer, patience_for
from raymt.buckets.transfers import probe_object
from raymt.buckets.uris import name_of
from raymt.cluster.actor_pool import SETTLING
from raymt.config.schema import ClusterSettings
from raymt.errors import RaymtError
from raymt.evaluation.evaluator import Runner
from raymt.files import probe_folder
from raymt.model.device import cpu_supports_bf16

log = logging.getLogger(__name__)

_ACTOR_STARTUP = 30.0  # seconds for the scoring actor to import torch, once it has room
_LONGEST_WAIT = 1e6  # seconds; Ray counts a timeout in 64 bits
_PROBE_CALLS = 3  # that a node makes to a store to check it, each of which may be retried

type Resources = dict[str, int]


def worker_resources(cluster: ClusterSettings, threads: int) -> Resources:
    """Return the Ray resources of one worker: its threads, and a GPU if the run uses GPUs."""
    has_gpus = ray.cluster_resources().get("GPU", 0) > 0
    return {"CPU": threads} | ({"GPU": 1} if cluster.uses_gpus(has_gpus) else {})


def await_room(
    cluster: ClusterSettings, resources: Resources, wanted: int, stop: threading.Event
) -> list[str]:
    """Wait up to `cluster.wait` seconds for room for `wanted` workers, and return their nodes.

    The list has an entry for each worker that fits, and it is an error if too few do. Each worker's
    room is requested on its own, so that the grants can be counted and an autoscaler sees the rest.
    """
    groups = [placement_group([resources]) for _ in range(wanted)]
    started, told = time.monotonic(), False
    try:
        while True:
            tables = map(placement_group_table, groups)
            granted = [t["bundles_to_node_id"][0] for t in tables if t["state"] == "CREATED"]
            waited = time.monotonic() - started
            if len(granted) == wanted or waited > max(SETTLING, cluster.wait):
                break
            if waited > SETTLING and not told:
                told = True
                log.info("Waiting up to %g s for room for %d workers", cluster.wait, wanted)
            if stop.wait(0.2):
                raise KeyboardInterrupt
    finally:
        for group in groups:
            remove_placement_group(group)
    if len(granted) < cluster.fewest_workers:
        raise _no_room(cluster, resources, len(granted))
    return granted


def _no_room(cluster: ClusterSettings, resources: Resources, granted: int) -> RaymtError:
    each = " and ".join(f"{count} {name}" for name, count in resources.items())
    present = ray.cluster_resources()
    total = " and ".join(f"{present.get(name, 0):g} {name}" for name in resources)
    on_cpus = ", set cluster.device=cpu" if "GPU" in resources else ""
    return RaymtError(
        f"The run needs {cluster.fewest_workers} workers of {each} each. After {cluster.wait:g} s "
        f"the cluster has room for {granted}; it has {total} in all. Lower cluster.workers or "
        f"cluster.threads, allow fewer with cluster.min_workers{on_cpus}, or raise cluster.wait "
        "to let an autoscaler add nodes."
    )


def check_shared(
    written: Mapping[str, Path], read: Mapping[str, Path], resources: Resources, patience: float
) -> int:
    """Check that every other node that could run a worker sees these paths, and count the nodes.

    Both mappings have the settings' names as keys. A fresh file in each `written` folder shows that
    the folder is shared, and is not just another one of the same name.
    """
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in _nodes_with(resources) if node["NodeID"] != here]
    if not nodes:
        return 0
    with ExitStack() as stack:
        files = {key: stack.enter_context(probe_folder(folder)) for key, folder in written.items()}
        files |= read
        named_paths = {**read, **written}
        for name, key in _ask(nodes, partial(_first_unusable, list(files.items())), patience):
            raise RaymtError(
                f"{name} cannot use {named_paths[key]}, where `{key}` lies. Set `{key}` to a "
                "bucket, or to a path on a file system that every node mounts at the same "
                "place, with the same permissions."
            )
    return len(nodes)


def check_buckets(
    folders: Mapping[str, Path], resources: Resources, patience: float, again: bool = False
) -> None:
    """Check that every node that could run a worker can write to these settings' buckets.

    The driver's own node is asked too, since Ray's processes do not get the driver's environment.
    The first check gives up soon, as the likely cause is a wrong setting. When it is made `again`,
    a failing store is retried as in any other transfer.
    """
    for key, folder in folders.items():
        with probe_object(folder) as probe:
            wait = patience + (_PROBE_CALLS * patience_for(name_of(probe)) if again else 0)
            check = partial(_try, probe, again)
            for name, problem in _ask(_nodes_with(resources), check, min(wait, _LONGEST_WAIT)):
                raise RaymtError(
                    f"{name} cannot use {folder}, where `{key}` lies: {problem} Each node takes "
                    "its credentials and endpoint from the environment that Ray was started in."
                )


def _try(probe: Path, again: bool) -> str | None:
    """On a node: return what keeps it from reading and writing an object, if anything."""
    if again:
        expect_an_answer(name_of(probe))
    try:
        transfers.write(probe, transfers.fetch(probe).read_bytes())
        probe.unlink()
    except FileNotFoundError:
        return "It does not see what the driver wrote there."
    except RaymtError as error:
        return str(error)
    return None


def warn_of_emulated_bf16(resources: Resources, timeout: float) -> None:
    """Warn if a node that could run a CPU worker has no native bf16."""
    nodes = _nodes_with(resources)
    if problems := list(_ask(nodes, _check_native_bf16, timeout)):
        log.warning(
            "%s %s (%d of %d nodes), and train.precision is bf16, so training will be much "
            "slower. Set train.precision=fp32.",
            *(*problems[0], len(problems), len(nodes)),
        )


def _check_native_bf16() -> str | None:
    return None if cpu_supports_bf16() else "has no native bf16"


def _nodes_with(resources: Resources) -> list[dict[str, Any]]:
    """Return the living nodes that are large enough for a worker."""
    return [
        node
        for node in ray.nodes()
        if node["Alive"]
        if all(node["Resources"].get(name, 0) >= count for name, count in resources.items())
    ]


def _ask(
    nodes: Sequence[dict[str, Any]], check: Callable[[], str | None], patience: float
) -> Iterator[tuple[str, str]]:
    """Run a check on each node, and yield the name and answer of each that has a complaint."""
    answers = [on_node(node["NodeID"], check, {}) for node in nodes]
    if answers:
        ray.wait(answers, num_returns=len(answers), timeout=patience)
    for node, answer in zip(nodes, answers, strict=True):
        name = f"The node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        if complaint := _answer_of(name, answer):
            yield name, complaint


def on_node[T](node: str, check: Callable[[], T], resources: Resources) -> "ray.ObjectRef[T]":
    """Start a check on the node with this ID, with these resources. It is tried only once."""
    task = ray.remote(_call).options(
        num_cpus=resources.get("CPU", 0),
        num_gpus=resources.get("GPU", 0),
        max_retries=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    )
    answer: ray.ObjectRef[T] = task.remote(check)
    return answer


def _call[T](check: Callable[[], T]) -> T:
    return check()


def _answer_of(node: str, answer: "ray.ObjectRef[str | None]") -> str | None:
    """Return the result of a node's check, or raise an error if it could not give one."""
    try:
        key: str | None = ray.get(answer, timeout=0)
    except ray.exceptions.GetTimeoutError:
        raise RaymtError(
            f"{node} does not answer. Check its shared file system or its way to the bucket, or "
            "raise cluster.wait if it is installing packages."
        ) from None
    except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
        raise RaymtError(
            f"{node} cannot run raymt ({str(error).strip().splitlines()[-1]}). Install the same "
            "version on every node, or name it in the job's runtime environment."
        ) from None
    except ray.exceptions.RayError:
        return None  # the node has just gone, and gets no worker
    return key


def _first_unusable(paths: Sequence[tuple[str, Path]]) -> str | None:
    """On a node: return the setting of the first path that it cannot read or write, if any."""
    for key, path in paths:
        try:
            if path.is_file():
                path.open("rb").close()
            elif key == "output":
                (path / socket.gethostname()).touch()
            else:
                list(path.iterdir())
        except OSError:
            return key
    return None


class ScoringActor:
    """Holds a GPU, and runs the final translations on it."""

    def run(self, translate: Callable[[], list[str]]) -> list[str]:
        return translate()


@contextmanager
def gpu_worker(resources: Resources, wait: float) -> Iterator[Runner]:
    """Yield a runner that translates in an actor with a worker's resources.

    The model is already saved, so if no GPU comes free or its node is lost, the driver takes over.
    """
    actor = ray.remote(ScoringActor).options(num_cpus=resources["CPU"], num_gpus=1).remote()
    lost = False

    def run(translate: Callable[[], list[str]]) -> list[str]:
        nonlocal lost
        if not lost:
            try:
                ray.get(actor.run.remote(list), timeout=min(wait, _LONGEST_WAIT) + _ACTOR_STARTUP)
                return list(ray.get(actor.run.remote(translate)))
            except ray.exceptions.RayError as error:
                lost, cause = True, type(getattr(error, "cause", error)).__name__
                log.warning("No GPU worker could translate (%s), so the driver scores.", cause)
        return translate()

    try:
        yield run
    finally:
        ray.kill(actor)
