"""Find a model in MLflow's registry, and download it into a cache.

MLflow is imported only once a `models:/` address is given.
"""

import logging
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from raymt.buckets.uris import is_uri
from raymt.config.addresses import Address, is_address, parse_address
from raymt.config.schema import TrackingSettings
from raymt.environment import user_cache
from raymt.errors import RaymtError
from raymt.files import PARTIAL, new_folder, value_hash
from raymt.storage.bucket_model import download_model
from raymt.storage.export_folder import StoredExport, is_export
from raymt.storage.model_folder import EXPORT, MANIFEST, ModelPath, StoredModel
from raymt.tracking.relocation import relocate_artifacts
from raymt.tracking.session import (
    DATABASE,
    SQLITE,
    checked_uri,
    database_of,
    escaped,
    mlflow_environment,
    summary_of,
    tracking_uri,
)

log = logging.getLogger(__name__)

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_QUICK = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", _TIMEOUT: "5"}
_NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the second is for an alias
_REFUSED_SECONDS = 60.0  # before a damaged version is downloaded again for a caller that polls

_one_at_a_time = threading.Lock()  # MLflow takes its settings from the process's environment
_verified: set[Path] = set()  # the downloads whose hashes this process has checked
_refused: dict[Path, tuple[float, str]] = {}  # when each damaged version was found, and the error


@dataclass(frozen=True)
class _Version:
    """One version of a model, as the store describes it."""

    address: Address  # which names no alias
    files: str  # the URI of its artifacts
    created: int  # tells it from a deleted version that had the same number


def locate(model: ModelPath) -> Path:
    """Return a local folder for a `models:/` address or a bucket's URI, or else the path itself.

    The store is asked each time, so a moved alias gives another folder. Each version is downloaded
    once, and its folder never changes. Threads and processes may call this at the same time.
    """
    if is_uri(model):
        return download_model(model)[0]
    if not is_address(model):
        return Path(model)
    return _fetch_into_cache(model)[0]


def versioned(address: str) -> str:
    """Return an address with the number of the version that its alias stands for now."""
    return str(_fetch_into_cache(address)[1])


def _fetch_into_cache(model: ModelPath) -> tuple[Path, Address]:
    return _fetch(parse_address(model), _default_store(), user_cache() / "raymt" / "models")


def fetch_base(
    address: Address, settings: TrackingSettings, run: Path, folder: Path
) -> tuple[Path, Address]:
    """Download a run's base into `folder`, from the store that the run is tracked in.

    Return the model's folder, and its address with the version's number in place of an alias.
    """
    store = tracking_uri(settings, run)
    if not settings.uri and _is_missing(store):
        store = _default_store()
    return _fetch(address, store, folder)


def _default_store() -> str:
    """Return the store that the program or its environment has chosen, or else a local file's."""
    mlflow = sys.modules.get("mlflow")
    chosen = os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("MLFLOW_REGISTRY_URI")
    with suppress(AttributeError):  # MLflow is not imported, or another thread is importing it
        if mlflow and mlflow.is_tracking_uri_set():
            chosen = mlflow.get_tracking_uri()
    return checked_uri(chosen) if chosen else _nearest_store(Path.cwd())


@cache
def _nearest_store(folder: Path) -> str:
    """Return the URI of the least deep mlflow.db under a folder. A process keeps to its choice."""
    for depth in range(4):
        found = sorted(folder.glob("*/" * depth + DATABASE))
        if len(found) > 1:
            raise RaymtError(
                f"Both {found[0]} and {found[1]} could hold the model. Choose one, as in "
                f"MLFLOW_TRACKING_URI={SQLITE}{found[0]}."
            )
        if found:
            return f"{SQLITE}{found[0]}"
    raise RaymtError(
        f"A models:/ address needs an MLflow store, and there is no {DATABASE} in or under "
        f"{folder}. Set MLFLOW_TRACKING_URI to a server, or to a file as in {SQLITE}runs/mlflow.db."
    )


def _is_missing(store: str) -> bool:
    return store.startswith(SQLITE) and not database_of(store).is_file()


def _fetch(address: Address, store: str, folder: Path) -> tuple[Path, Address]:
    if _is_missing(store):  # MLflow would create it
        raise RaymtError(
            f"Cannot find {address}: there is no file {database_of(store)}. Set "
            "MLFLOW_TRACKING_URI to the store that the model was registered in."
        )
    if store.startswith(SQLITE):
        relocate_artifacts(database_of(store))
    with _one_at_a_time:
        with mlflow_environment(_QUICK), _explained(address, store):
            version = _look_up(address, store)
        label = re.sub(r"[^\w-]+", "-", f"{address.name[:60]} {version.address.version or ''}")
        key = value_hash(str(version.address), version.files, version.created)[:16]
        model = folder / f"{label.strip('-')}-{key}" / "model"
        if model not in _verified or not model.is_dir():
            _ensure_download(version, store, model)
            _verified.add(model)
    return model, version.address


def _look_up(address: Address, store: str) -> _Version:
    from mlflow import MlflowClient

    client = MlflowClient(escaped(store))
    if address.alias:
        found = client.get_model_version_by_alias(address.name, address.alias)
    elif address.version:
        found = client.get_model_version(address.name, address.version)
    else:
        logged = client.get_logged_model(address.name)
        return _Version(address, logged.artifact_location, logged.creation_timestamp)
    files = client.get_model_version_download_uri(address.name, found.version)
    return _Version(Address(address.name, str(found.version)), files, found.creation_timestamp)


@contextmanager
def _explained(address: Address, store: str) -> Iterator[None]:
    """Turn the errors of MLflow, and of its database's driver, into one that says what to do."""
    try:
        yield
    except Exception as error:
        if getattr(error, "error_code", None) in _NOT_FOUND:
            raise RaymtError(
                f"MLflow at {store} has no {address}: {summary_of(error).rstrip('.')}. Check the "
                "address, and MLFLOW_TRACKING_URI. `raymt ui` on that store lists its models."
            ) from None
        raise RaymtError(
            f"Cannot get {address} from MLflow at {store}: {summary_of(error).rstrip('.')}. Check "
            "the store and your credentials, or give a model's folder."
        ) from None


def _ensure_download(version: _Version, store: str, model: Path) -> None:
    """Download a version, unless its folder is there and whole. Other processes wait meanwhile."""
    when, message = _refused.get(model, (0.0, ""))
    if message and time.monotonic() < when + _REFUSED_SECONDS:
        raise RaymtError(message)
    if _is_whole(model):  # which needs no lock, so the cache may be read-only
        return
    model.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(model.parent / ".lock"):
        if _is_whole(model):
            return
        for stale in (model, *model.parent.glob(f"{PARTIAL}*")):
            shutil.rmtree(stale, ignore_errors=True)
        log.info("Downloading %s", version.address)
        with new_folder(model) as partial:
            artifacts = _download(version, store, partial.with_name("artifacts"))
            try:
                _model_among(artifacts).replace(partial)
                _verify(partial)
            except RaymtError as error:
                problem = str(error).replace(f"{partial}/", "").partition(" Copy the model")[0]
                message = f"{version.address} cannot be used. {problem} Choose another version."
                _refused[model] = time.monotonic(), message
                raise RaymtError(message) from None


def get_transfer_environment() -> dict[str, str]:
    """Return MLflow's timeout for transferring a model's file, or else the user's own timeout.

    A server that proxies artifacts sends nothing while it copies a whole file to or from its store.
    """
    return {_TIMEOUT: os.environ.get(_TIMEOUT, "3600")}


def _download(version: _Version, store: str, folder: Path) -> Path:
    with mlflow_environment(get_transfer_environment()), _explained(version.address, store):
        from mlflow.artifacts import download_artifacts

        uri = escaped(store)
        return Path(download_artifacts(version.files, dst_path=str(folder), tracking_uri=uri))


def _model_among(artifacts: Path) -> Path:
    """Return the model or export among a version's files, whether raymt logged it or a user did."""
    for folder in (artifacts, *sorted(artifacts.glob("data/*"))):
        if (folder / MANIFEST).is_file() or (folder / EXPORT).is_file():
            return folder
    raise RaymtError(f"It has no {MANIFEST}, so it is not a model of raymt's.")


def _verify(folder: Path) -> None:
    """Check the hash of each file of a model or an export."""
    if is_export(folder):
        StoredExport(folder)
    else:
        StoredModel(folder).verify()


def _is_whole(folder: Path) -> bool:
    with suppress(RaymtError):
        _verify(folder)
        return True
    return False
