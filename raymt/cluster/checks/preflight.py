"""Preflight checks, which refuse a run that is sure to fail. Most come before the data is read."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from raymt.buckets.uris import mirror, uri_of
from raymt.cluster.ray_startup import cluster_address, connected_ray, ray_is_running
from raymt.config.schema import ClusterSettings, Config
from raymt.environment import JOB_COPY
from raymt.errors import RaymtError
from raymt.model.device import usable_gpus
from raymt.planning.base_model import needs_copy
from raymt.planning.forecast import state_values
from raymt.planning.plan import TrainPlan
from raymt.storage.model_folder import MANIFEST, find_model

_ANSWER_SECONDS = 40.0  # that a node gets to check its paths, even if cluster.wait is shorter
_SHARED = ("output", "data.cache", "base")  # the settings whose paths every node must see


def is_local(cluster: ClusterSettings) -> bool:
    """Return whether the workers run on this machine, and not on a Ray cluster of the user's."""
    return not cluster_address(cluster.address) and not ray_is_running()


def check_job_paths(config: Config) -> None:
    """Refuse paths that do not work in a Ray job.

    A job runs in a copy of its working directory, which lacks git-ignored files and is deleted
    later.
    """
    check_job_output(config)
    check_job_data(config)


def check_job_output(config: Config) -> None:
    """Refuse an output, cache or tracking file that would be deleted with the Ray job."""
    kept = {"output": config.output, "data.cache": config.data.cache}
    for key, path in (kept | {"tracking.uri": config.tracking.uri}).items():
        if JOB_COPY in (path or ""):
            scheme = "sqlite:///" if key == "tracking.uri" else ""
            raise RaymtError(
                f"`{key}` lies in Ray's temporary copy of the working directory ({path}), which "
                "is deleted after the job. Give an absolute path on a file system that all nodes "
                f"share, as in {key}={scheme}/shared/runs/{Path(path or '').name}."
            )


def check_job_data(config: Config) -> None:
    """Refuse a `data.root` that was not uploaded with the Ray job."""
    if (root := config.data.root) and JOB_COPY in root and not Path(root).exists():
        raise RaymtError(
            f"`data.root` is not in Ray's copy of the working directory ({root}): the upload skips "
            f"git-ignored files. Give an absolute path, as in data.root=/shared/{Path(root).name}."
        )


@contextmanager
def checked_cluster(config: Config) -> Iterator[None]:
    """Check this machine, or join the user's cluster for the whole job and check that."""
    cluster = config.cluster
    if is_local(cluster):
        check_gpus(cluster)
        yield
        return
    with connected_ray(cluster_address(cluster.address)):
        from raymt.cluster.resources import await_room, warn_of_emulated_bf16, worker_resources

        resources = worker_resources(cluster, cluster.threads or 1)
        await_room(cluster, resources, cluster.fewest_workers, threading.Event())
        check_nodes(config, resources)
        if config.train.precision == "bf16" and "GPU" not in resources:
            warn_of_emulated_bf16(resources, _ANSWER_SECONDS)
        yield


def check_nodes(
    config: Config, resources: dict[str, int], keys: Collection[str] = _SHARED, again: bool = False
) -> int:
    """Check that the other nodes see the paths of these settings, and count those nodes.

    Workers read the token stores in the cache, and never the corpora themselves. With `again`, the
    cluster has passed once, so a failing bucket is waited for.
    """
    from raymt.cluster.resources import check_buckets, check_shared

    written = {"output": mirror(config.output), "data.cache": config.cache}
    # Workers read a registered model or a checkpoint from its copy in the cache.
    read = (
        {"base": find_model(config.base) / MANIFEST}
        if config.base and not needs_copy(config.base) and not uri_of(config.cache)
        else {}
    )
    written = {key: path for key, path in written.items() if key in keys}
    read = {key: path for key, path in read.items() if key in keys}
    patience = min(max(config.cluster.wait, _ANSWER_SECONDS), config.cluster.timeout * 100)
    buckets = {key: written.pop(key) for key, path in list(written.items()) if uri_of(path)}
    check_buckets(buckets, resources, patience, again)
    return check_shared(written, read, resources, patience)


def check_memory(plan: TrainPlan) -> None:
    """Refuse weights and optimiser state that alone would overfill this machine."""
    cluster = plan.cluster
    if not is_local(cluster) or usable_gpus(cluster.device):
        return
    held = plan.modules_in(0) if cluster.offload == "disk" else plan.modules
    floats = sum(plan.sizes[name] for name in held)
    floats += sum(state_values(plan, name) for name in plan.trainable.intersection(held))
    needed, present = 4 * floats / 1e9, psutil.virtual_memory().total / 1e9
    if needed > present:
        raise RaymtError(
            f"The model and its optimiser need {needed:,.0f} GB, and this machine has "
            f"{present:.0f}. Choose a smaller model.preset or model.width, or set "
            "cluster.offload=disk with train.schedule=sequential."
        )


def check_gpus(cluster: ClusterSettings) -> None:
    """Refuse more workers than this machine has usable GPUs, if they are to have one each."""
    gpus = usable_gpus(cluster.device)
    if cluster.uses_gpus(gpus > 0) and gpus < cluster.fewest_workers:
        raise RaymtError(
            f"Each worker needs a GPU of its own, and this machine has {gpus} for "
            f"{cluster.workers}. Lower cluster.workers, or set cluster.device=cpu."
        )
