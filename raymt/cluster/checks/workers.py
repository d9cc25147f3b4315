"""The checks that need Ray: a collective among the workers, and the devices of their nodes."""

import dataclasses
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import ray
import torch
from torch import distributed

from raymt.cluster.attempt import Attempt
from raymt.cluster.checks.device import BUILD_SECONDS, NAMES
from raymt.cluster.checks.probes import Check
from raymt.cluster.resources import Resources, on_node
from raymt.cluster.supervisor import run_attempt
from raymt.config.schema import ClusterSettings
from raymt.errors import MEMORY_CURE, RaymtError
from raymt.storage.run_folder import locked
from raymt.training.collectives import World

COLLECTIVE_CURE = (
    "Check that the workers can reach each other on any port, and that GLOO_SOCKET_IFNAME or "
    "NCCL_SOCKET_IFNAME names the right interface."
)

_COLLECTIVE_SECONDS = 60.0
_NODE_SECONDS = BUILD_SECONDS + 120  # the driver's check comes first, and Python has to start
_VALUES = 1 << 16  # sent to each worker


def check_collective(nodes: Sequence[str], resources: Resources, cluster: ClusterSettings) -> str:
    """Start a worker for each entry of `nodes` as training does, and have them exchange data."""
    timeout = min(cluster.timeout, _COLLECTIVE_SECONDS)
    with tempfile.TemporaryDirectory(prefix="raymt-doctor-") as folder, locked(Path(folder), 0):
        task = pickle.dumps(_exchange)
        attempt = Attempt(Path(folder), uuid.uuid4().hex, task, len(nodes), resources, timeout)
        if failure := run_attempt(attempt, threading.Event()):
            cure = "" if failure.final else failure.cure or COLLECTIVE_CURE
            if " stalled " in failure.cause:
                cure = COLLECTIVE_CURE
            elif MEMORY_CURE in cure:  # that is for training, and nothing is trained here
                cure = "Check the limits on open files and on memory, and Ray's logs."
            raise RaymtError(f"{failure.cause} {cure}".strip())
    workers = f"{len(nodes)} worker{'s' * (len(nodes) > 1)}"
    backend = "NCCL" if "GPU" in resources else "gloo"
    return f"An all-reduce and an all-to-all among {workers} gave the right values, over {backend}."


def _exchange(world: World, stop: threading.Event) -> None:
    """On each worker: run the two collectives that a step uses, and check their results."""
    world.has_started = True
    world.barrier()
    ranks = torch.arange(float(world.size), device=world.device).repeat_interleave(_VALUES)
    sent = ranks + world.size * world.rank
    distributed.all_to_all_single(received := torch.empty_like(sent), sent)
    distributed.all_reduce(total := torch.full_like(ranks, world.rank + 1))
    right = (received == world.size * ranks + world.rank) & (total == sum(range(world.size + 1)))
    if not right.all():
        raise RaymtError(
            f"Worker {world.rank} received wrong values. Check the links between the devices; "
            "NCCL_P2P_DISABLE=1 avoids the direct ones between GPUs."
        )
    world.barrier()


def check_devices(
    check: Callable[[], list[Check]], nodes: Sequence[str], resources: Resources
) -> list[Check]:
    """Run the device checks once on each of the nodes, with a worker's resources, and merge them.

    A check shows the first node on which it failed, or else the first node.
    """
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    answers = {node: on_node(node, check, resources) for node in dict.fromkeys(nodes)}
    ray.wait(list(answers.values()), num_returns=len(answers), timeout=_NODE_SECONDS)
    merged = []
    for checks in zip(*map(_checks_of, answers.values()), strict=True):
        named = [(hosts[node], one) for node, one in zip(answers, checks, strict=True)]
        shown = [(host, one) for host, one in named if not one.ok] or named
        host, first = shown[0]
        more = f" and {len(shown) - 1} more" if len(shown) > 1 else ""
        merged.append(dataclasses.replace(first, detail=f"{first.detail} (On {host}{more}.)"))
    return merged


def _checks_of(answer: "ray.ObjectRef[list[Check]]") -> list[Check]:
    """Return a node's results. If it gave none in time, all its checks fail."""
    try:
        return list(ray.get(answer, timeout=0))
    except ray.exceptions.RayError as error:
        ray.cancel(answer, force=True)
        detail = (
            f"The node could not run the check ({str(error).strip().splitlines()[-1][:200]}). "
            "See that it is up, has room for a worker, and has the same raymt."
        )
        return [Check(name, False, detail) for name in NAMES]
