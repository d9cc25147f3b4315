"""`raymt ui`: serve MLflow's pages for a local tracking file, on the loopback interface."""

import logging
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import webbrowser
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from raymt.errors import RaymtError, without_secrets
from raymt.files import absolute
from raymt.storage.run_folder import RunFolder, is_run
from raymt.tracking.relocation import relocate_artifacts
from raymt.tracking.session import (
    DATABASE,
    MLFLOW_ENVIRONMENT,
    SQLITE,
    database_of,
    escaped,
    mlflow_environment,
    summary_of,
)

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_QUERY = "?workflowType=machine_learning"  # MLflow's default is its GenAI view
_QUIET_SERVER = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore",
}


def find_store(place: Path | None) -> str:
    """Return the tracking URI of a run folder, of a file, or of the newest file under a folder."""
    if place is None and (uri := os.environ.get("MLFLOW_TRACKING_URI")):
        return uri
    place = absolute(place or Path())
    if place.is_file():
        return f"{SQLITE}{place}"
    uri = str(RunFolder(place).tracking_state().get("uri", ""))
    if uri and (not uri.startswith(SQLITE) or database_of(uri).is_file()):
        return uri
    if is_run(place) and (beside := place.parent / DATABASE).is_file():  # they were moved together
        return f"{SQLITE}{beside}"
    found = [path for depth in range(4) for path in place.glob("*/" * depth + DATABASE)]
    if not found:
        raise RaymtError(
            f"There is no {DATABASE} in or near {place}. Give a run folder, or train first."
        )
    return f"{SQLITE}{max(found, key=lambda path: path.stat().st_mtime)}"


def open_ui(place: Path | None, port: int, browser: bool) -> None:
    """Print the addresses of MLflow's pages. For a local store, serve them until Ctrl-C."""
    uri = find_store(place)
    if uri.startswith(SQLITE):
        _check_database(database_of(uri))
        relocate_artifacts(database_of(uri))
    pages = find_pages(uri, place)
    if uri.startswith(("http://", "https://")):
        _show(without_secrets(uri).rstrip("/"), pages, browser)
        return
    port = _free_port(port)
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts", "--uvicorn-opts", "--log-level warning"]
    if entry_points(group="mlflow.app", name="raymt"):  # absent if raymt is not installed
        command += ["--app-name", "raymt"]
    settings = MLFLOW_ENVIRONMENT | _QUIET_SERVER | {"MLFLOW_BACKEND_STORE_URI": escaped(uri)}
    log.info("Starting MLflow on %s", without_secrets(uri))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, start_new_session=True
    ) as server:
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.25)
            if server.poll() is None:
                _show(f"http://{_HOST}:{port}", pages, browser)
                log.info("Press Ctrl-C to stop.")
            if server.wait():
                raise RaymtError("MLflow's server stopped. Its messages above say why.")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def find_pages(uri: str, path: Path | None) -> list[str]:
    """Return the relative URLs of the run in `path`, if any, and of its experiment's table of runs.

    Without such a run, the experiment is that of the newest run. Deleted ones are skipped.
    """
    run_id = RunFolder(path).tracking_state().get("run_id") if path and path.is_dir() else None
    with mlflow_environment():
        from mlflow import MlflowClient  # MLflow reads its settings on import

        from raymt.tracking.run_table import VIEW_KEY, save_table_view

        try:
            client = MlflowClient(escaped(uri))
            experiment_ids = [found.experiment_id for found in client.search_experiments()]
            search_runs = partial(client.search_runs, experiment_ids, max_results=1)
            given_runs = search_runs(f"attributes.run_id = '{run_id}'") if run_id else []
            runs = given_runs or search_runs(order_by=["attributes.start_time DESC"])
        except Exception as error:  # from MLflow or from its database driver
            log.warning("Cannot list the runs in %s: %s", without_secrets(uri), summary_of(error))
            return [""]
        if not runs:
            return [""]
        experiment_id = runs[0].info.experiment_id
        view = f"&viewStateShareKey={VIEW_KEY}" if save_table_view(client, experiment_id) else ""
    table = f"/#/experiments/{experiment_id}/runs"
    return [*([f"{table}/{run_id}{_QUERY}"] if given_runs else []), f"{table}{_QUERY}{view}"]


def _check_database(database: Path) -> None:
    """Refuse a file that is not an MLflow store, in which MLflow would create its tables."""
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as store:
            store.execute("SELECT experiment_id FROM runs LIMIT 1")
    except sqlite3.Error as error:
        raise RaymtError(
            f"{database} is not an MLflow file ({error}). Give a run folder."
        ) from None


def _free_port(wanted: int) -> int:
    """Return the first free port from `wanted` upwards."""
    return next(port for port in range(wanted, 65536) if not _taken(port))


def _taken(port: int) -> bool:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError:
        return True
    return False


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _show(base_url: str, pages: list[str], browser: bool) -> None:
    print(*(base_url + page for page in pages), sep="\n", flush=True)
    if browser:
        webbrowser.open(base_url + pages[0])
