"""Decide whether a command may resume what is in its output folder, and claim that folder.

Repeating a command resumes its run. So before anything is written, the command's settings and the
fingerprints of its inputs are compared with those in `run.json`.
"""

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from raymt.buckets import transfers
from raymt.buckets.lease import Lease
from raymt.buckets.uris import name_of, uri_of
from raymt.config.interpolation import escaped
from raymt.config.load import build_config
from raymt.config.schema import CORPUS_LISTS, Config
from raymt.config.trees import flatten, to_tree
from raymt.data import versions
from raymt.errors import RaymtError
from raymt.files import write_bytes
from raymt.planning.run_config import RunConfig
from raymt.storage.bucket_run import holding, push
from raymt.storage.model_folder import MANIFEST
from raymt.storage.run_folder import (
    RunFolder,
    RunRecord,
    is_run,
    prune_synthetic,
    read_run,
)

log = logging.getLogger(__name__)

type Changes = dict[str, tuple[Any, Any]]  # by setting, the stored value and the new one

# These say where things are or where they run. Data and the base are compared by content.
_LOCATIONS = (
    *("output", "base", "cluster.", "tracking.", "data.root", "data.cache"),
    *(f"data.{name}" for name in CORPUS_LISTS),
)
# The settings, or their prefixes, that may differ from those of the run that is resumed.
_MAY_CHANGE = (
    *_LOCATIONS,
    "decode.",
    "train.steps",
    "train.checkpoint_every",
    "train.validate_every",
    "train.patience",
    "train.average",
    "train.precision",
)


class Resumption:
    """One command's view of its output folder.

    `check` compares the settings, which needs no data. `check_inputs` compares the data and the
    base model. `claimed` does both again under the folder's lock, and `finish` marks the end.
    """

    def __init__(self, run: RunConfig) -> None:
        self._run, self._config = run, run.config
        self.path, self._paths = run.folder, RunFolder(run.folder)
        self.lease: Lease | None = None  # while a folder in a bucket is claimed

    def check(self) -> Changes:
        """Return the settings that differ from the stored run's, or refuse to resume with them.

        A folder with neither a checkpoint nor a model has nothing to lose, so any settings will do
        there. A folder that holds something other than a run is refused.
        """
        if not is_run(self.path):
            if self.path.exists() and (not self.path.is_dir() or any(self._foreign_files())):
                raise RaymtError(
                    f"The output {self.path} exists and is not a run folder. Set `output` to a new "
                    "or empty folder."
                )
            return {}
        stored = read_run(self.path)
        if not self.has_work():
            return {}
        if stored.action != self._run.action:
            raise self._cannot_resume(f"it was started by `raymt {stored.action}`")
        old, new = (flatten(to_tree(config)) for config in (stored.config, self._config))
        values = {key: (old.get(key), new.get(key)) for key in new | old}
        changes = {key: both for key, both in values.items() if both[0] != both[1]}
        refused = [key for key in changes if not key.startswith(_MAY_CHANGE)]
        if "train.steps" in changes and _has_default_warmup(self._config):
            refused = [key for key in refused if key != "train.warmup"]
        if refused:
            raise self._cannot_resume(
                "; ".join(self._describe(key, *changes[key]) for key in refused)
            )
        if "train.steps" in changes:
            self._check_length(stored, self._describe("train.steps", *changes["train.steps"]))
        return changes

    def check_inputs(self, fingerprints: Mapping[str, str]) -> None:
        """Refuse to resume if the training data, validation data or base model has changed."""
        if not self.has_work():
            return
        changed = self._changed_inputs(fingerprints)
        if "test_data" in changed and "training_data" in changed:
            raise self._cannot_resume(
                "its test data has changed, and so has its training data, which excludes the test "
                "sentences (to score other test data, use `raymt evaluate --data`)"
            )
        for name in changed:
            if name != "test_data":
                raise self._cannot_resume(f"its {name.replace('_', ' ')} has changed")

    @contextmanager
    def claimed(self, fingerprints: Mapping[str, str]) -> Iterator[bool]:
        """Lock the folder, check it and store the settings. Yield whether any work is left."""
        self.path.mkdir(parents=True, exist_ok=True)
        with holding(self.path, self._config.cluster.timeout) as self.lease:
            unfinished = self._begin(fingerprints)
            push(self.lease)
            yield unfinished
            push(self.lease)

    def has_work(self) -> bool:
        """Return whether the folder holds a checkpoint or a model, which must not be lost."""
        return self._paths.has_work()

    def looks_finished(self) -> bool:
        """Return whether the stored run has its model, and the settings ask for nothing more.

        This reads no data, so `is_finished` has the last word.
        """
        return (
            all(key.startswith(_LOCATIONS) for key in self.check())
            and (self._paths.model / MANIFEST).exists()
            and read_run(self.path).finished
        )

    def is_finished(self, fingerprints: Mapping[str, str]) -> bool:
        """Return whether nothing is left to do. New test data would still have to be scored."""
        return self.looks_finished() and not self._changed_inputs(fingerprints)

    def refuse_if_busy(self) -> None:
        """Raise an error if another command is writing to the folder."""
        if is_run(self.path):
            with holding(self.path, self._config.cluster.timeout):
                pass

    def finish(self) -> None:
        """Record that the run has finished."""
        dataclasses.replace(read_run(self.path), finished=True).write(self.path)
        push(self.lease)

    def _begin(self, fingerprints: Mapping[str, str]) -> bool:
        """Make the locked folder ready for this command, and return whether any work is left."""
        changes, finished = self.check(), False
        if self.has_work():
            self.check_inputs(fingerprints)
            for key, values in changes.items():
                log.info("Changed: %s", self._describe(key, *values))
            finished = self.is_finished(fingerprints)
            if not finished and not self._paths.saved_steps():
                raise self._cannot_resume(
                    "its checkpoints are gone, so it cannot go on (to score other test data, use "
                    "`raymt evaluate --data`)"
                )
        elif is_run(self.path) and not self._is_repeat(fingerprints):
            # The earlier attempt saved nothing, and its logged curves are not this run's.
            prune_synthetic(self.path, needed=())
            for path in (self._paths.events, self._paths.tracking):
                path.unlink(missing_ok=True)
        self._store_settings(fingerprints, finished)
        return not finished

    def _store_settings(self, fingerprints: Mapping[str, str], finished: bool) -> None:
        """Write the run's record, and its resolved config as a file that can be trained from."""
        run = self._run
        record = RunRecord(
            action=run.action,
            config=run.config,
            fingerprints=fingerprints,
            finished=finished,
            data_version=run.data_version,
            rewarm=run.rewarm,
            scaled=run.scaled,
            planned_steps=run.planned_steps,
            ended_from=run.ended_from,
            base_copy=name_of(run.base.folder) if run.base and run.base_is_copy else None,
        )
        record.write(self.path)
        config = yaml.safe_dump(escaped(to_tree(run.config)), sort_keys=False, allow_unicode=True)
        write_bytes(self._paths.config, config.encode())

    def _changed_inputs(self, fingerprints: Mapping[str, str]) -> list[str]:
        """Return the names of the fingerprints that differ. An older run may lack some."""
        stored = read_run(self.path).fingerprints
        return [name for name, value in fingerprints.items() if stored.get(name, value) != value]

    def _is_repeat(self, fingerprints: Mapping[str, str]) -> bool:
        """Return whether the stored run has the same settings and inputs as this one."""
        same_settings = to_tree(read_run(self.path).config) == to_tree(self._config)
        return same_settings and not self._changed_inputs(fingerprints)

    def _check_length(self, stored: RunRecord, change: str) -> None:
        """Refuse a new train.steps that the stored run cannot take. `change` describes it."""
        train, saved = self._config.train, max(self._paths.saved_steps(), default=0)
        planned = stored.planned_steps or stored.config.train.steps
        # The first release's fingerprint of the data depends on where the pivot phase starts.
        is_fixed = train.bridge == "pivot" and stored.data_version == versions.FIRST
        if (is_fixed or train.back_translate_every) and train.steps > planned:
            raise self._cannot_resume(
                f"{change}, but its pivot or back-translation phases were planned for the "
                "original length, so it can be ended early and not made longer"
            )
        if train.steps < saved:
            raise RaymtError(
                f"Cannot resume the run in {self.path}: {change}, which is below its saved step. "
                f"Give {saved} to end it there, or more to train on."
            )

    def _foreign_files(self) -> Iterator[Path]:
        """Yield what the user keeps in a folder that is not yet a run folder.

        The data cache does not count: it is filled before the folder is claimed, and may lie inside
        it.
        """
        present = transfers.children(self.path) if uri_of(self.path) else self.path.iterdir()
        visible = (path for path in present if not path.name.startswith("."))
        return (path for path in visible if not self._config.cache.is_relative_to(path))

    def _describe(self, key: str, old: Any, new: Any) -> str:
        """Describe a changed setting, without its values if it came from the environment."""
        if key in self._run.from_environment:
            return (
                f"{key}, which is {self._run.from_environment[key]}, has another value than before"
            )
        return _describe_change(key, old, new)

    def _cannot_resume(self, why: str) -> RaymtError:
        return RaymtError(
            f"Cannot resume the run in {self.path}: {why}. Restore what it had, or set `output` to "
            "a new folder."
        )


def _has_default_warmup(config: Config) -> bool:
    """Return whether train.warmup is the default, which follows from the run's length."""
    tree = to_tree(config)
    del tree["train"]["warmup"]
    return build_config(tree).train.warmup == config.train.warmup


def _describe_change(key: str, old: Any, new: Any) -> str:
    """Describe a changed setting. A list of corpora is shown by its paths, if those differ."""
    if key.removeprefix("data.") in CORPUS_LISTS:
        paths = [", ".join(corpus["path"] for corpus in side) or "none" for side in (old, new)]
        old, new = paths if paths[0] != paths[1] else (old, new)
    was, now = (json.dumps(value, ensure_ascii=False).strip('"') for value in (old, new))
    return f"{key} was {was} and is now {now}"
