"""Save and load checkpoints: the trainable modules, their optimiser state and the `TrainState`.

All ranks write into a temporary folder, which gets its final name only when it is complete. A
record lists the hash of every file, so that a damaged checkpoint is noticed and skipped. In a
bucket, each rank uploads its files while training goes on, and the record is written last.
"""

import copy
import dataclasses
import functools
import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymt.buckets import transfers
from raymt.buckets.transfers import fetch
from raymt.buckets.uris import name_of
from raymt.errors import RaymtError, full_disk, is_disk_full
from raymt.files import PARTIAL, discard_folder, file_hash, sync
from raymt.model.parameters import load_flat, load_tensors, save_tensors
from raymt.records import DAMAGE, read_record, write_record
from raymt.storage.events import EventLog
from raymt.storage.model_folder import module_path
from raymt.storage.run_folder import CHECKPOINT_RECORD, RunFolder, optimiser_path, prune_synthetic
from raymt.training.uploads import Upload
from raymt.training.worker import Worker

FORMAT = 2

_NEWEST_KEPT = 2


@dataclass
class TrainState:
    """Everything but the modules that a run needs to resume. The step fixes the data order."""

    step: int = 0  # the number of steps done
    target_tokens: int = 0
    seconds: float = 0.0  # spent on training steps and on synthetic data
    best: list[tuple[float, int]] = field(default_factory=list)  # validation loss and step
    validated: int = 0  # the step of the last validation
    since_best: int = 0  # validations since the best one
    skips: int = 0  # updates in a row that were skipped because they were not finite
    pack_tokens: int = 0  # the most tokens in a pack; format 1 had only the plain path


class Checkpoints:
    """One worker's part in saving and loading. Every rank must call each public method."""

    def __init__(self, worker: Worker, events: EventLog) -> None:
        self._worker, self._world, self._events = worker, worker.world, events
        self._folder = RunFolder(worker.plan.folder)
        self._root = self._folder.checkpoints
        self._upload: Upload | None = None

    def save(self, state: TrainState) -> None:
        """Write a checkpoint, and delete those that are no longer needed.

        If any rank cannot write, all ranks raise the same error, and the older checkpoints stay.
        """
        self.wait()
        lease, step = self._worker.plan.lease, state.step
        if lease:  # the mirror's copies have all been uploaded
            shutil.rmtree(self._root, ignore_errors=True)
        elif self._world.rank == 0:
            self._remove_partial()
        # A new name each time, which no worker of an earlier attempt can be writing to.
        name = self._world.gather(f"{PARTIAL}{uuid.uuid4().hex}")[0]
        partial = self._root / name / (str(self._world.rank) if lease else "")
        parts = self._on_all_ranks(lambda: self._write_modules(partial), step)
        files = dict(sorted(item for part in parts for item in part.items()))
        commit = functools.partial(self._commit, partial, copy.deepcopy(state), files)
        if lease:
            self._upload = Upload(self._folder, self._world, step, name, partial, commit)
        else:
            self._on_all_ranks(commit, step)

    def wait(self) -> None:
        """Wait until the last checkpoint has reached its bucket, if it is being uploaded.

        One that has failed gets a second try, since the store may have recovered long ago.
        """
        upload, self._upload = self._upload, None
        if upload:
            try:
                self._finish(upload)
            except RaymtError:
                upload.start()
                self._finish(upload)

    def _finish(self, upload: Upload) -> None:
        try:
            self._on_all_ranks(upload.sent, upload.step)
            self._on_all_ranks(upload.committed, upload.step)
        finally:
            upload.abandon()

    def _on_all_ranks(self, write: Callable[[], Any], step: int) -> list[Any]:
        """Call `write` and return every rank's result, or raise on all ranks if one failed."""
        result = problem = None
        try:
            result = write()
        except OSError as error:
            problem = f"{error.strerror or error}. Check the file system and its permissions"
            if is_disk_full(error):
                problem = f"{full_disk(error)}. Free some space there"
        except RaymtError as error:
            problem = str(error).rstrip(".")
        except FloatingPointError as error:
            problem = f"{error} is not finite. Lower train.learning_rate, in a new output folder"
        results, problems = zip(*self._world.gather([result, problem]), strict=True)
        if problem := next(filter(None, problems), None):
            if self._world.rank == 0 and not self._worker.plan.lease:
                self._remove_partial()
            self._world.barrier()
            raise RaymtError(
                f"Cannot save step {step} in {self._root}: {problem}. The same command "
                "resumes from the last whole checkpoint."
            )
        return list(results)

    def _write_modules(self, folder: Path) -> dict[str, str]:
        """Write this rank's modules and their optimiser state, and return each file's hash."""
        hashes = {}
        for name, module in self._worker.one_by_one(self._worker.modules_to_save()):
            for path, tensors in [
                (module_path(folder, name), module.tensors),
                (optimiser_path(folder, name), module.state()),
            ]:
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    raise FloatingPointError(name)
                save_tensors(path, tensors)
                hashes[path.relative_to(folder).as_posix()] = file_hash(path)
        return hashes

    def _commit(self, partial: Path, state: TrainState, files: dict[str, str]) -> None:
        """On rank 0, write the record and put it in place, which makes the checkpoint count."""
        if self._world.rank > 0:
            return
        record = {"progress": dataclasses.asdict(state), "files": files}
        write_record(written := partial / CHECKPOINT_RECORD, FORMAT, record)
        if self._worker.plan.lease:
            transfers.upload(written, self._folder.checkpoint(state.step) / CHECKPOINT_RECORD)
        else:
            self._discard(state.step)
            partial.rename(self._folder.checkpoint(state.step))
            sync(self._root)
        self._prune(state)
        self._events.write("saved", step=state.step)

    def _discard(self, step: int) -> None:
        """Delete a checkpoint, but keep any files that a user has put in its folder."""
        names = self._worker.plan.trainable
        own = {path(Path(), name) for name in names for path in (module_path, optimiser_path)}
        is_own, folder = {*own, Path(CHECKPOINT_RECORD)}.__contains__, self._folder.checkpoint(step)
        transfers.remove_folder(folder, is_own, CHECKPOINT_RECORD)
        discard_folder(folder, is_own)

    def _remove_partial(self) -> None:
        for folder in self._root.glob(f"{PARTIAL}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def resume(self) -> TrainState | None:
        """Load the newest undamaged checkpoint and return its state, or None for a new run."""
        steps = self._world.gather(self._folder.saved_steps())[0]
        for step in reversed(steps):
            if self.is_whole(step):
                return self._load(step)
        if steps:
            raise RaymtError(
                f"Every checkpoint in {self._root} is damaged. Restore one, or set `output` to "
                "a new folder."
            )
        return None

    def _load(self, step: int) -> TrainState:
        folder = self._folder.checkpoint(step)
        self.load_weights([step])
        for name in self._trained():
            self._worker.modules[name].set_state(load_tensors(fetch(optimiser_path(folder, name))))
        state = TrainState(**read_record(fetch(folder / CHECKPOINT_RECORD), FORMAT)["progress"])
        state.best = [(loss, at) for loss, at in state.best]  # JSON has made lists of them
        return state

    def is_whole(self, step: int) -> bool:
        """Return whether a checkpoint is undamaged, and record a warning if it is damaged.

        Each rank checks the files of its own modules, and all get the same answer.
        """
        faults = [fault for fault in self._world.gather(self._find_damage(step)) if fault]
        if faults and self._world.rank == 0:
            # The run folder is left out, since its path may come from the environment.
            fault = faults[0].replace(f"{self._folder.path}/", "")
            fault = fault.replace(f"{name_of(self._folder.path)}/", "")
            name = self._folder.checkpoint(step).relative_to(self._folder.path)
            message = f"The checkpoint {name} cannot be used, and is skipped: {fault}."
            self._events.write("warning", message=message)
        return not faults

    def load_weights(self, steps: Sequence[int]) -> None:
        """Set the trainable modules' weights to their average over these steps' checkpoints."""
        for name, module in self._worker.one_by_one(self._trained()):
            first, *others = (fetch(module_path(self._folder.checkpoint(s), name)) for s in steps)
            total = load_flat(first, module.layout)
            for file in others:
                total += load_flat(file, module.layout)
            module.set_weights(total.div_(len(steps)))

    def _find_damage(self, step: int) -> str | None:
        """Return what is wrong with a checkpoint's record or this rank's files, if anything."""
        folder = self._folder.checkpoint(step)
        try:
            record = read_record(fetch(folder / CHECKPOINT_RECORD), FORMAT)
            if TrainState(**record["progress"]).step != step:
                return "its record is of another step"
            for name in self._worker.modules_to_save():
                for path in (module_path(folder, name), optimiser_path(folder, name)):
                    relative = path.relative_to(folder).as_posix()
                    if file_hash(fetch(path)) != record["files"][relative]:
                        return f"{relative} is damaged"
        except DAMAGE as error:
            return f"it is incomplete or damaged ({error})"
        return None

    def _prune(self, state: TrainState) -> None:
        """Delete all checkpoints but the newest two and those that validated best.

        Any checkpoint after the current step is a damaged one that resuming skipped, so it goes
        too. Synthetic data stays for as long as a checkpoint could resume in its phase.
        """
        steps = self._folder.saved_steps()
        newest = [step for step in steps if step <= state.step][-_NEWEST_KEPT:]
        kept = {*newest, *(step for _, step in state.best)}.intersection(steps)
        for step in {*steps, *self._folder.uploaded_steps()} - kept:
            self._discard(step)
        plan = self._worker.plan
        starts = {plan.schedule.phase_at(step).start for step in kept}
        prune_synthetic(plan.folder, starts)

    def _trained(self) -> list[str]:
        return [name for name in self._worker.modules if name in self._worker.plan.trainable]
