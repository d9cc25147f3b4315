"""Gather a checkpoint's weights, and the other files of its model, into a temporary folder.

A checkpoint holds only the modules that are being trained. The run's `outline.json` lists the rest.
The files are hard-linked, or copied where that cannot be done, so they outlast the checkpoint when
training prunes it.
"""

import logging
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raymt.buckets import transfers
from raymt.errors import RaymtError
from raymt.files import file_hash, writing_to
from raymt.records import DAMAGE, Record, read_record, write_record
from raymt.storage.run_folder import CHECKPOINT_RECORD, FORMAT, RunFolder, is_run, read_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outline:
    """What is known about a run's model before it has been trained."""

    action: str
    manifest: Record  # with the base's lineage, and no hash for the modules that are being trained
    starts: list[int]  # for each of the manifest's tasks, the steps that come before its first
    files: dict[str, str]  # each file's hash by its path in the model, empty if it is being trained
    vocabularies: dict[str, str]  # for the paths of those that the run built, its own file's name

    def write(self, run: RunFolder) -> None:
        write_record(run.outline, FORMAT, vars(self))


class _Unusable(Exception):
    """A checkpoint is damaged or gone, though another of the same run may be whole."""


class Snapshot:
    """One checkpoint's model files in `folder`, which is deleted along with this object.

    `hashes` has the hash of each file, by its path inside the folder.
    """

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, self.run = checkpoint, checkpoint.parent.parent
        try:
            record = read_record(checkpoint / CHECKPOINT_RECORD, FORMAT)
            self.step: int = record["progress"]["step"]
            saved = dict(record["files"])
        except DAMAGE as error:
            raise _Unusable(f"its {CHECKPOINT_RECORD} is damaged ({error!r})") from None
        self.outline = _read_outline(self.run, checkpoint, self.step)
        self.hashes = {name: sha or saved.get(name, "") for name, sha in self.outline.files.items()}
        self.folder = Path(tempfile.mkdtemp(prefix="raymt-checkpoint-"))
        weakref.finalize(self, _remove, self.folder, os.getpid())
        for name, sha in self.outline.files.items():
            if not sha and not self._take(checkpoint / name, name):
                raise _Unusable(f"{name} is missing or damaged")
        for name in self.outline.vocabularies:
            kept = RunFolder(self.run).vocabularies / self.outline.vocabularies[name]
            if not self._take(kept, name):
                raise RaymtError(f"{kept} is missing or damaged. Restore it from a backup.")
        if inherited := [name for name in self.hashes if not (self.folder / name).exists()]:
            self._take_from_base(inherited)

    def _take_from_base(self, names: list[str]) -> None:
        """Add the base's files, which the run's own model also has once the run has finished."""
        base = Path(read_run(self.run).base_folder or self.run)
        places = base, RunFolder(base).model, RunFolder(self.run).model
        for name in names:
            if not any(self._take(place / name, name) for place in places):
                raise RaymtError(
                    f"{self.checkpoint} needs {name} from the run's base {base}, where it is "
                    "missing or has changed. Put the base back, or resume the run with `base` set "
                    "to its new place."
                )

    def _take(self, source: Path, name: str) -> bool:
        """Add a file under this name and return True, if it is there and has the right hash."""
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError), writing_to(target):
            transfers.fetch(source)
            try:
                os.link(source.resolve(), target)
            except OSError:  # it is on another file system, or another user's
                shutil.copyfile(source, target)
            if file_hash(target) == self.hashes[name]:
                return True
        target.unlink(missing_ok=True)
        return False


def take_snapshot(path: Path) -> Snapshot:
    """Gather the files of a checkpoint, or of a run's newest checkpoint that is whole."""
    if is_run(path):
        return _of_newest(RunFolder(path))
    try:
        return Snapshot(path)
    except _Unusable as error:
        problem = f"cannot be used: {error}"
    if not path.exists():
        problem = "does not exist. A run keeps only its newest and its best checkpoints"
    steps = ", ".join(map(str, RunFolder(path.parent.parent).saved_steps())) or "none"
    raise RaymtError(
        f"The checkpoint {path} {problem}. Give another (the saved steps are: {steps}), or give "
        "the run folder."
    )


def _of_newest(run: RunFolder) -> Snapshot:
    tried: set[int] = set()
    while untried := set(run.saved_steps()) - tried:  # training may save and prune meanwhile
        tried.add(step := max(untried))
        try:
            snapshot = Snapshot(run.checkpoint(step))
        except _Unusable as error:
            if run.checkpoint(step).exists():
                log.warning("The checkpoint of step %d is skipped: %s.", step, error)
            continue
        log.warning("The run %s has no model yet. Using its checkpoint of step %d.", run.path, step)
        return snapshot
    raise RaymtError(
        f"The run {run.path} has no model yet, and every checkpoint is damaged. Restore one, or "
        "train into a new `output`."
    )


def _read_outline(run: Path, checkpoint: Path, step: int) -> Outline:
    if not is_run(run):
        raise RaymtError(
            f"The checkpoint {checkpoint} needs the vocabularies and settings in its run folder. "
            "Use it where the run wrote it, or copy the whole run folder."
        )
    path = RunFolder(run).outline
    try:
        record = read_record(path, FORMAT)
        outline = Outline(**{name: record[name] for name in Outline.__annotations__})
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in outline.files):
            raise ValueError("a file has an unsafe name")
    except DAMAGE:
        problem = "is damaged" if path.exists() else "is missing, as in a run of an older raymt"
        raise RaymtError(
            f"The checkpoint of step {step} cannot be used, because {path} {problem}. Repeat the "
            "run's command, which writes that file as it starts."
        ) from None
    return outline


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child that is exiting
        shutil.rmtree(folder, ignore_errors=True)
