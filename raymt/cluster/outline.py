"""Write a run's `outline.json`, with which `storage/snapshot.py` makes a model of a checkpoint."""

import dataclasses
import logging
from pathlib import Path
from typing import cast

from raymt.cluster.publish import manifest_for, trained_modules
from raymt.config.interpolation import escaped
from raymt.config.trees import to_tree
from raymt.errors import RaymtError
from raymt.planning.prepare import PreparedRun, prepare
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import Action, read_run_config
from raymt.storage.model_folder import Trained, vocabulary_path
from raymt.storage.run_folder import RunFolder, read_run
from raymt.storage.snapshot import Outline
from raymt.tracking.registry import fetch_base

log = logging.getLogger(__name__)


def write_outline(prepared: PreparedRun) -> None:
    """Store the model's manifest but for its trained weights, so that checkpoints can be used."""
    plan, base, paths = prepared.plan, prepared.run.base, RunFolder(prepared.run.folder)
    manifest = manifest_for(prepared, dict.fromkeys(trained_modules(prepared), ""))
    starts = dict.fromkeys(base.manifest.trained if base else (), 0)
    for task, step in plan.schedule.first_steps():
        starts.setdefault(Trained(task.source, task.target, task.kind), step)
    old = base.manifest.vocabularies if base else {}
    built = {
        vocabulary_path(Path(), name).as_posix(): prepared.corpora.vocabulary_files[name].name
        for name, entry in manifest.vocabularies.items()
        if entry != old.get(name)
    }
    Outline(
        action=prepared.run.action,
        manifest=dataclasses.asdict(manifest),
        starts=[starts[task] for task in manifest.trained],
        files={file.as_posix(): sha for file, sha in manifest.files.items()},
        vocabularies=dict(sorted(built.items())),
    ).write(paths)


def restore_outline(run: Path) -> None:
    """Write the outline that a run of format 1 lacks, by planning it again from its data."""
    record = read_run(run)
    log.warning("Reading the data of the run %s once, so that its checkpoints can be used.", run)
    tree = escaped(to_tree(dataclasses.replace(record.config, output=str(run))))
    try:
        config = read_run_config(cast(Action, record.action), tree, (), fetch_base)
        prepared = prepare(config)
        Resumption(prepared.run).check_inputs(prepared.fingerprints())
        write_outline(prepared)
    except (RaymtError, OSError) as error:
        raise RaymtError(
            f"The checkpoints of {run} need {RunFolder(run).outline.name}, which could not be made "
            f"from the run's data: {str(error).rstrip('.')}. If the data or the base has moved, "
            "repeat the run's command with its new place, which writes that file as it starts."
        ) from None
