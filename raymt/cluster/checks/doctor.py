"""The checks of `raymt doctor`, which find in about a minute what would make a long job fail."""

import dataclasses
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path

from raymt.buckets.transfers import probe_object
from raymt.buckets.uris import uri_of
from raymt.cluster.checks.device import NAMES, check_device
from raymt.cluster.checks.preflight import (
    check_gpus,
    check_job_data,
    check_job_output,
    check_nodes,
    is_local,
)
from raymt.cluster.checks.probes import Check, Probe, run_apart, skipped
from raymt.cluster.launch import ray_for_workers
from raymt.cluster.precision import choose_cpu_precision
from raymt.config.schema import CORPUS_LISTS, ClusterSettings, Config
from raymt.config.sources import ConfigSource
from raymt.errors import RaymtError, masked
from raymt.files import probe_folder
from raymt.model.device import usable_gpus
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import RunConfig, read_run_config
from raymt.storage.run_folder import locked
from raymt.tracking.registry import fetch_base

log = logging.getLogger(__name__)

_NO_CONFIG = {"languages": ["en", "de"], "output": "unused", "data": {"train": ["unused"]}}
_SHARED_KEYS = {"data": ("data.cache", "base"), "output": ("output",)}
_ROWS_READ = 2000  # of each corpus
_RAY_CURE = "Check that the cluster is up, and has the same raymt, Ray and Python."
_PRIVATE_RAY_CURE = (
    "Ray needs open files, shared memory and a temporary folder with a short path (RAY_TMPDIR). "
    "With cluster.workers=1, a run needs no Ray."
)
_PRIVATE_RAY_SECONDS = 300.0  # the supervisor ends a stall sooner, and can name the worker


def run_checks(config: ConfigSource | None, overrides: list[str]) -> list[Check]:
    """Check the devices, workers and paths of a config's run, or else of this machine."""
    if config is None:
        run = read_run_config(None, _NO_CONFIG, _without_paths(overrides))
        paths = [skipped(name, "no config was given") for name in _SHARED_KEYS]
    else:
        run = read_run_config(None, config, overrides, fetch_base)
        run.warn_of_unused_settings()
        paths = _check_paths(run)
    if is_local(run.config.cluster):
        overridden = any(override.startswith("cluster.workers=") for override in overrides)
        workers_given = config is not None or overridden
        checks = _check_machine(run, workers_given) + paths
    else:
        checks = _check_cluster(run, paths, config is not None)
    return [dataclasses.replace(check, detail=masked(check.detail)) for check in checks]


def _without_paths(overrides: list[str]) -> list[str]:
    """Return the overrides, after refusing any that makes sense only with a config."""
    for override in overrides:
        if not override.startswith(("model.", "train.", "cluster.")):
            raise RaymtError(
                f"Without a config only model, train and cluster settings can be set, and not "
                f"'{override}'. Give the config first."
            )
    return overrides


def _device_check(
    run: RunConfig, cluster: ClusterSettings, is_on_this_machine: bool = False
) -> Callable[[], list[Check]]:
    """Return the check of a device for the run's model. It can be sent to another node."""
    config, adapter = run.config, run.base.architecture.widest_adapter if run.base else 0
    check = partial(
        check_device, config.model, config.train, cluster, config.data.vocab_size, adapter
    )
    return partial(check, cpu_precision=choose_cpu_precision(run)) if is_on_this_machine else check


def _check_machine(run: RunConfig, workers_given: bool) -> list[Check]:
    """Check this machine's device, and then its workers on a private Ray."""
    log.info("Checking the device")
    cluster = run.config.cluster
    checks = _device_check(run, cluster, is_on_this_machine=True)()
    if not checks[NAMES.index("driver")].ok:
        cluster = dataclasses.replace(cluster, device="cpu")
    if workers_given and cluster.workers == 1:
        return [*checks, skipped("collective", "a single local worker trains without Ray")]
    log.info("Starting Ray workers")
    test = partial(_private_collective, cluster, workers_given)
    return checks + run_apart([Probe("collective", test, _PRIVATE_RAY_CURE, _PRIVATE_RAY_SECONDS)])


def _private_collective(cluster: ClusterSettings, workers_given: bool) -> str:
    """Check the collectives among workers on a private Ray.

    Unless the user has given the number of workers, there is one for each GPU, or two on CPUs.
    """
    if not workers_given:
        cluster = dataclasses.replace(cluster, workers=usable_gpus(cluster.device) or 2)
    check_gpus(cluster)
    with ray_for_workers(cluster) as resources:
        return _collective(cluster, resources, _room(cluster, resources))


def _check_cluster(run: RunConfig, paths: list[Check], has_paths: bool) -> list[Check]:
    """Check the devices where the workers would run, and the paths from every node."""
    config = run.config
    cluster, resources, nodes = config.cluster, dict[str, int](), list[str]()
    with ExitStack() as stack:

        def find_room() -> str:
            resources.update(stack.enter_context(ray_for_workers(cluster)))
            nodes.extend(_room(cluster, resources))
            return ""

        if (room := Probe("collective", find_room, _RAY_CURE).run()).ok:
            from raymt.cluster.checks.workers import check_devices

            log.info("Checking the devices of the workers' nodes")
            there = dataclasses.replace(cluster, device="cuda" if "GPU" in resources else "cpu")
            checks = check_devices(_device_check(run, there), nodes, resources)
            collective = partial(_collective, cluster, resources, nodes)
            checks.append(Probe("collective", collective, _RAY_CURE).run())
        else:
            checks = [*map(_unchecked, NAMES), room]
        for local in paths:
            if has_paths and local.ok:
                shared = Probe(
                    local.name, partial(_check_shared, config, resources, local), _RAY_CURE
                )
                local = shared.run() if resources else _unchecked(local.name)
            checks.append(local)
    return checks


def _unchecked(name: str) -> Check:
    return Check(
        name, False, "It was not checked, because no worker could start. Mend `collective` first."
    )


def _room(cluster: ClusterSettings, resources: dict[str, int]) -> list[str]:
    """Return the node of each worker that the cluster has room for."""
    from raymt.cluster.resources import await_room  # Ray reads its settings on import

    return await_room(cluster, resources, cluster.workers, threading.Event())


def _collective(cluster: ClusterSettings, resources: dict[str, int], nodes: list[str]) -> str:
    from raymt.cluster.checks.workers import check_collective

    log.info("Starting %d Ray worker%s", len(nodes), "s" * (len(nodes) > 1))
    return check_collective(nodes, resources, cluster)


def _check_shared(config: Config, resources: dict[str, int], local: Check) -> str:
    """Extend a check of paths that passed on this machine to the cluster's other nodes."""
    others = check_nodes(config, resources, _SHARED_KEYS[local.name])
    return f"{local.detail} Other nodes that could run a worker and see it too: {others}."


def _check_paths(run: RunConfig) -> list[Check]:
    """Check the data and the output from this process, on threads, since a mount may hang."""
    cure = "Check the file system and its permissions, or set {} to another path."
    probes = [
        Probe("data", partial(_check_data, run), cure.format("data.root or data.cache")),
        Probe("output", partial(_check_output, run), cure.format("`output`")),
    ]
    return list(map(_run_with_timeout, probes))


def _run_with_timeout(probe: Probe) -> Check:
    done: list[Check] = []
    thread = threading.Thread(target=lambda: done.append(probe.run()), daemon=True)
    thread.start()
    thread.join(probe.seconds)
    return done[0] if done else probe.timed_out()


def _check_data(run: RunConfig) -> str:
    """Find every corpus's files and parse the start of each. Only the driver needs them."""
    config, files, trained = run.config, set(), set[str]()
    check_job_data(config)
    for role in CORPUS_LISTS:
        for corpus in getattr(config.data, role):
            reader = run.reader(corpus, role)
            if not sum(1 for _ in islice(reader.rows(), _ROWS_READ)):
                raise RaymtError(f"{corpus.path} has no text. Copy it again, or take it out.")
            for source in reader.sources:
                next(source.blocks(), None)
            files.update(reader.sources)
            if role not in ("valid", "test"):
                trained.update(reader.sides or reader.wanted)
    known = run.base.manifest.languages if run.base else ()
    if missing := [code for code in config.languages if code not in {*trained, *known}]:
        raise RaymtError(
            f"There is no training text in {', '.join(missing)}. Add it to data.train, or take "
            "the language out of `languages`."
        )
    _try_writing("data.cache", config.cache)
    return f"The corpora's {len(files)} file(s) can be read, and {config.cache} can be written."


def _check_output(run: RunConfig) -> str:
    """Check that the run could start or resume in its folder, and write and lock there."""
    config = run.config
    check_job_output(config)
    Resumption(run).check()
    _try_writing("output", run.folder, lock=True)
    if config.cluster.scratch and config.cluster.offload == "disk" and is_local(config.cluster):
        _try_writing("cluster.scratch", Path(config.cluster.scratch))
    return f"{run.folder} can be written and locked."


def _try_writing(key: str, folder: Path, lock: bool = False) -> None:
    try:
        with (
            probe_folder(folder) as probe,
            probe_object(folder) if uri_of(folder) else nullcontext(),
        ):
            (probe / "file").write_text("A full disk refuses this.")
            if lock:
                with locked(probe, 0):
                    pass
    except OSError as error:
        raise RaymtError(
            f"Cannot write to {folder}: {error.strerror}. Set `{key}` to a folder that you can "
            f"write to{', on a file system that has flock' if lock else ''}."
        ) from None
