"""Choose where a run is tracked, and keep MLflow up to date from a background thread."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from filelock import FileLock

from raymt.buckets.uris import is_uri, uri_of
from raymt.config.schema import TrackingSettings
from raymt.environment import environment, keep_a_working_directory
from raymt.errors import RaymtError, is_disk_full, masked, without_secrets
from raymt.storage.events import Follower
from raymt.tracking.relocation import ARTIFACT_DIRECTORY, relocate_artifacts

if TYPE_CHECKING:
    from raymt.tracking.recorder import MlflowStore

log = logging.getLogger(__name__)

SQLITE = "sqlite:///"
DATABASE = "mlflow.db"
MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}

_INTERVAL = 5.0  # seconds between updates
_PATIENCE = 30.0  # seconds that a finished run waits for MLflow
_DEFAULTS = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the follower retries
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class Recording(Protocol):
    """What the thread updates: the MLflow run of a training run, or that of a study."""

    def catch_up(self, abandoned: threading.Event) -> None:
        """Send MLflow whatever it lacks, and stop early once `abandoned` is set."""


def tracking_uri(settings: TrackingSettings, run: Path) -> str:
    """Return the URI in `tracking.uri`, or else in MLFLOW_TRACKING_URI, or else a local file's.

    That file lies beside the run folder, so that neighbouring runs share it and can be compared.
    SQLite cannot work in a bucket, so runs there share a file in the user's own data folder.
    """
    folder = run.parent
    if uri_of(run):
        folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share", "raymt")
    return checked_uri(
        settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{folder / DATABASE}"
    )


def database_of(uri: str) -> Path:
    """Return the file of a sqlite:/// URI, which may end in options such as ?timeout=30."""
    return Path(re.sub(r"\?\w+=[^/]*$", "", uri.removeprefix(SQLITE)))


def checked_uri(uri: str) -> str:
    """Return a store's URI, with a file's path made absolute. Refuse one that MLflow cannot use."""
    if is_uri(uri.removeprefix(SQLITE)):
        raise RaymtError(
            "MLflow's database cannot lie in a bucket. Set tracking.uri (or MLFLOW_TRACKING_URI) "
            "to a server, or to a local file such as sqlite:///runs/mlflow.db."
        )
    if uri.startswith(SQLITE):
        return SQLITE + os.path.abspath(uri.removeprefix(SQLITE))
    if uri.startswith("file:") or ("://" not in uri and uri != "databricks"):
        raise RaymtError(
            f"MLflow cannot track into '{uri.rpartition('@')[2]}'. Set tracking.uri (or "
            "MLFLOW_TRACKING_URI) to a server such as http://localhost:5000, or to a file such as "
            "sqlite:///runs/mlflow.db."
        )
    return uri


def escaped(uri: str) -> str:
    """Return a URI as MLflow must be given it. raymt's own SQLite URIs hold the plain path."""
    if not uri.startswith(SQLITE):
        return uri
    found = re.search(r"\?\w+=[^/]*$", uri)
    query = found[0] if found else ""
    return uri.removesuffix(query).translate({ord(c): f"%{ord(c):02X}" for c in "%?#"}) + query


def mlflow_environment(defaults: Mapping[str, str] | None = None) -> AbstractContextManager[None]:
    """Quieten MLflow and turn off its telemetry for a block. The user's own timeouts stay."""
    chosen = {
        name: os.environ.get(name, x) for name, x in {**_DEFAULTS, **(defaults or {})}.items()
    }
    return environment(chosen | MLFLOW_ENVIRONMENT)


def summary_of(error: Exception) -> str:
    """Return the start of an error from MLflow or its database, on one line."""
    summary = masked(str(error)).partition("\n")[0]
    if is_disk_full(error) or "disk is full" in summary:
        return "its disk is full"
    return without_secrets(summary)[:300]


@contextmanager
def tracking(settings: TrackingSettings, run: Path) -> Iterator[None]:
    """Copy a run's events to MLflow during the block.

    Trouble with MLflow causes only a warning, and repeating the command copies what is missing.
    """

    def open_recorder(store: "MlflowStore") -> Recording:
        from raymt.tracking.recorder import MlflowRecorder

        return MlflowRecorder(store, run)

    with following(settings, run, open_recorder):
        yield


@contextmanager
def following(
    settings: TrackingSettings, run: Path, opener: Callable[["MlflowStore"], Recording]
) -> Iterator[None]:
    """Keep the recording that `opener` creates up to date during the block, if tracking is on.

    `opener` is called only once MLflow's environment is set, since MLflow reads that on import.
    """
    if not settings.enabled:
        yield
        return
    uri = tracking_uri(settings, run)
    tracker = _Tracker(uri, settings.experiment, run, opener)
    with mlflow_environment(), _catching_up(tracker, uri):
        yield


@contextmanager
def _catching_up(tracker: "_Tracker", uri: str) -> Iterator[None]:
    """Run the tracker's thread during the block, and warn at the end if MLflow is behind."""
    follower = Follower(tracker.catch_up, _INTERVAL)
    try:
        yield
    finally:
        problem = tracker.problem if follower.finish(_PATIENCE) else "it does not answer"
        tracker.abandoned.set()
        if problem:
            log.warning(
                "MLflow at %s is not up to date: %s. Repeat the command to upload what is missing.",
                without_secrets(uri),
                problem,
            )


class _Tracker:
    """Opens a recording and updates it. It keeps any error in `problem`, and tries again later."""

    def __init__(
        self, uri: str, experiment: str, run: Path, opener: Callable[["MlflowStore"], Recording]
    ) -> None:
        self._uri, self._experiment, self._run, self._opener = uri, experiment, run, opener
        self._recorder: Recording | None = None
        self.problem: str | None = None
        self.abandoned = threading.Event()  # a call that returns after the run must not go on

    def catch_up(self) -> None:
        try:
            keep_a_working_directory(self._run)
            self._recorder = self._recorder or self._open()
            self._recorder.catch_up(self.abandoned)
            self.problem = None
        except Exception as error:
            self.problem = summary_of(error)

    def _open(self) -> Recording:
        from raymt.tracking.recorder import MlflowStore  # MLflow reads its settings on import

        if not self._uri.startswith(SQLITE):
            return self._opener(MlflowStore(self._uri, self._experiment, None))
        database = database_of(self._uri)
        database.parent.mkdir(parents=True, exist_ok=True)
        # Two runs that create the same file at once would break each other's migrations.
        with FileLock(database.with_name(f".{database.name}.lock")):
            relocate_artifacts(database)
            artifacts = database.parent / ARTIFACT_DIRECTORY
            return self._opener(MlflowStore(self._uri, self._experiment, artifacts))
