"""Open what a call is given as a model: a path, or an address in MLflow's registry."""

from pathlib import Path

from raymt.files import absolute
from raymt.storage.export_folder import StoredExport, is_export
from raymt.storage.model_folder import MANIFEST, ModelPath, StoredModel
from raymt.storage.run_folder import CHECKPOINT_RECORD, RunFolder, is_run
from raymt.tracking.registry import locate


def local_path(model: ModelPath) -> Path:
    """Return a path that `StoredModel` or `StoredExport` can open.

    A registered model is downloaded, and a checkpoint of format 1 gets the outline that it needs.
    """
    path = locate(model)
    if (run := _run_of_checkpoint(absolute(path))) and not RunFolder(run).outline.exists():
        from raymt.cluster.outline import restore_outline  # which imports all of planning

        restore_outline(run)
    return path


def open_model(model: ModelPath) -> StoredModel:
    """Open a model folder, a run, a checkpoint or a registered model."""
    return StoredModel(local_path(model))


def open_model_or_export(model: ModelPath) -> StoredModel | StoredExport:
    path = local_path(model)
    return StoredExport(absolute(path)) if is_export(absolute(path)) else StoredModel(path)


def _run_of_checkpoint(path: Path) -> Path | None:
    """Return the run folder, if the path is a checkpoint or a run that has only checkpoints."""
    if (path / CHECKPOINT_RECORD).is_file():
        return path.parent.parent if is_run(path.parent.parent) else None
    run = RunFolder(path)
    return (
        path if is_run(path) and not (run.model / MANIFEST).exists() and run.saved_steps() else None
    )
