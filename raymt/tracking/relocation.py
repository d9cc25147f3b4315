"""Update the artifact URIs in an mlflow.db that was moved or copied with its artifacts.

MLflow stores absolute URIs, and has no API that changes them.
"""

import os
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

ARTIFACT_DIRECTORY = "mlartifacts"  # beside the database

_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate_artifacts(database: Path) -> None:
    """Point the URIs in `database` at the artifact directory beside it, if their files are there.

    A read-only or invalid database is left unchanged.
    """
    directory = Path(os.path.abspath(database)).with_name(ARTIFACT_DIRECTORY)
    if not (database.is_file() and directory.is_dir()):
        return
    new_root = directory.as_uri()
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection, connection:
        runs = connection.execute(
            "SELECT artifact_location, run_uuid FROM experiments JOIN runs USING (experiment_id) "
            "WHERE artifact_location LIKE ? AND artifact_location != ?",
            (f"file://%/{ARTIFACT_DIRECTORY}", new_root),
        ).fetchall()
        for old_root in {root for root, run_id in runs if (directory / run_id).is_dir()}:
            for table, column in _URI_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": old_root, "new": new_root},
                )
            # MLflow caches each run's artifact location for the life of the process.
            module = sys.modules.get("mlflow.tracking._tracking_service.utils")
            getattr(module, "_artifact_repos_cache", {}).clear()
