"""A study's own MLflow run, with its training runs nested under it."""

import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from raymt.config.schema import TrackingSettings
from raymt.errors import masked
from raymt.files import write_bytes
from raymt.storage.run_folder import RunFolder
from raymt.tracking.session import following

if TYPE_CHECKING:
    from raymt.tracking.recorder import MlflowStore

_PARENT = "mlflow.parentRunId"


@dataclass
class StudyStatus:
    """How a study ended, and the reports to store in its MLflow run."""

    status: str = "RUNNING"
    files: list[Path] = field(default_factory=list)  # text files, to log as artifacts


@contextmanager
def parent_run(
    settings: TrackingSettings, key_file: Path, title: str, runs: Mapping[str, Path]
) -> Iterator[StudyStatus]:
    """Track a study during the block, and nest the MLflow runs of the folders `runs` under it.

    `key_file` holds a random key, by which a repeated study finds the same MLflow run again. Its
    modification time is the study's start time, so it is written even while MLflow is unreachable.
    """
    if settings.enabled and not key_file.exists():
        write_bytes(key_file, uuid.uuid4().hex.encode())
    outcome = StudyStatus()
    opener = partial(_ParentRun, key_file=key_file, title=title, runs=runs, outcome=outcome)
    with following(settings, next(iter(runs.values())), opener):
        try:
            yield outcome
            outcome.status = "FINISHED"
        except BaseException as error:
            outcome.status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            raise


class _ParentRun:
    def __init__(
        self,
        store: "MlflowStore",
        key_file: Path,
        title: str,
        runs: Mapping[str, Path],
        outcome: StudyStatus,
    ) -> None:
        self._store, self._runs, self._outcome = store, runs, outcome
        key, start_time = key_file.read_text(), key_file.stat().st_mtime
        self._id = store.run_with(key, masked(title), {"kind": "study"}, start_time)
        store.client.update_run(self._id, status="RUNNING")
        self._adopted: set[str] = set()

    def catch_up(self, abandoned: threading.Event) -> None:
        """Nest the runs that have appeared and, once the study has ended, log its reports."""
        client, status = self._store.client, self._outcome.status
        for name, folder in self._runs.items():
            state = RunFolder(folder).tracking_state()
            child = state.get("run_id") if state.get("uri") == self._store.address else None
            if child and child not in self._adopted and not abandoned.is_set():
                if not self._store.find("attributes.run_id", child):
                    continue  # its store was wiped; the run is about to be recorded anew
                # A run has one parent, so one that studies share stays under the first.
                if _PARENT not in client.get_run(child).data.tags:
                    client.set_tag(child, _PARENT, self._id)
                client.set_tag(self._id, f"run.{name}", child)
                self._adopted.add(child)
        if status != "RUNNING" and not abandoned.is_set():
            for file in self._outcome.files:
                client.log_text(self._id, masked(file.read_text(encoding="utf-8")), file.name)
            client.set_terminated(self._id, status)
