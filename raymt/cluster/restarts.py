"""Train on Ray, and restart the workers from the last checkpoint after a fault."""

import logging
import pickle
import shutil
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from raymt.cluster.attempt import Attempt, Failure
from raymt.cluster.resources import Resources, await_room
from raymt.cluster.supervisor import run_attempt
from raymt.config.schema import ClusterSettings
from raymt.errors import RaymtError, masked
from raymt.evaluation.scores import bleu
from raymt.planning.plan import TrainPlan
from raymt.storage.events import EventLog
from raymt.storage.run_folder import RunFolder
from raymt.training.trainer import train

log = logging.getLogger(__name__)


def train_on_ray(
    plan: TrainPlan,
    cluster: ClusterSettings,
    resources: Resources,
    check_nodes: Callable[[], object],
    stop: threading.Event,
) -> None:
    """Run attempts until one succeeds, each with as many workers as there is room for.

    It gives up on a failure that a restart cannot mend, or after `cluster.restarts` restarts that
    saved no new checkpoint.
    """
    paths, task = RunFolder(plan.folder), pickle.dumps(partial(train, plan, scorer=bleu))
    failures, last_saved = 0, paths.saved_steps()[-1:]
    while True:
        workers = len(await_room(cluster, resources, cluster.workers, stop))
        check_nodes()
        log.info("Starting %d Ray worker%s", workers, "s" * (workers > 1))
        attempt = Attempt(
            plan.folder, uuid.uuid4().hex, task, workers, resources, cluster.timeout, plan.lease
        )
        attempt.scratch.mkdir(parents=True)
        try:
            if (failure := run_attempt(attempt, stop)) and not failure.final:
                log.warning("%s", failure.cause)  # first, since the file system may hang
        finally:
            shutil.rmtree(paths.ray_scratch, ignore_errors=True)
        if failure is None:
            return
        saved = paths.saved_steps()[-1:]
        failures = failures + 1 if saved == last_saved else 1
        last_saved = saved
        details = _keep_details(failure, paths.failure_log)
        message = " ".join(filter(None, [failure.cause, failure.cure, details]))
        if stop.is_set():
            raise KeyboardInterrupt
        if failure.final:
            raise RaymtError(message)
        if failures > cluster.restarts:
            raise RaymtError(
                f"{message} That is failure {failures} since the last checkpoint, and "
                f"cluster.restarts is {cluster.restarts}. Repeat the command to resume."
            )
        EventLog(plan.folder).write("restarting", message=masked(failure.cause), failures=failures)


def _keep_details(failure: Failure, path: Path) -> str:
    """Write a failure's traceback to `path`, and return a sentence that says where it is."""
    if failure.details:
        with suppress(OSError):
            path.write_text(masked(f"{failure.cause}\n\n{failure.details}"))
            return f"{path} has the details."
    return ""
