"""The run folder: every path in it, its record `run.json`, and its lock.

docs/reference/formats.md describes the files. Other modules get their paths from here, except
those inside a model, which model_folder.py has. This one imports no torch, because Ray's
supervisor loads it too.
"""

import fcntl
import logging
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from raymt.buckets import transfers
from raymt.buckets.transfers import Guard
from raymt.buckets.uris import mirror, uri_of
from raymt.config.convert import build
from raymt.config.schema import Config
from raymt.config.trees import to_tree
from raymt.data.pairs import Pairs
from raymt.errors import RaymtError
from raymt.files import PARTIAL, discard_folder, read_json
from raymt.records import DAMAGE, HASHES, read_record, write_record
from raymt.version import VERSION

log = logging.getLogger(__name__)

FORMAT = 2
MANIFEST = "manifest.json"  # in a model's folder
CHECKPOINT_RECORD = "checkpoint.json"  # in each checkpoint's folder

_STEP = "step-"  # starts the name of a checkpoint, and of a phase's synthetic data
# What raymt writes in a folder of synthetic data. Anything else is the user's, and stays.
_SYNTHETIC_FILE = re.compile(
    r"\d+/((source|target)/(tokens|offsets|store\.json)|index/(rows|index\.json))|sha256\.json"
)


class RunFolder:
    """The paths in a run folder. Making one touches nothing on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.yaml"  # every setting, resolved
        self.events = path / "events.jsonl"
        self.tracking = path / "tracking.json"  # the run's place in MLflow
        self.outline = path / "outline.json"  # what makes a model of each checkpoint
        self.failure_log = path / "failure.log"
        self.model = path / "model"
        self.previous_models = path / "previous-models"  # replaced models, by id
        self.checkpoints = path / "checkpoints"
        self.vocabularies = path / "vocabularies"
        self.synthetic_data = path / "made"
        self.held_out_sets = path / "held-out"
        self.base_overlap = self.held_out_sets / "base-overlap.json"  # test sentences to exclude
        # The hidden ones are working files.
        self.lock = path / ".lock"
        self.token_budget = path / ".budget.json"  # a study writes it before the run starts
        self.warm_starts = path / ".start"  # the first weights of a new language's modules
        self.next_model = path / ".chosen"  # the workers' final modules, until they are published
        self.replaced_model = path / ".replaced"  # the old model, while the new one moves in
        self.ray_scratch = path / ".ray"
        # These are for a run in a bucket.
        self.incoming_model = path / ".incoming"  # the new model, while it overwrites the old one
        self.receipts = path / ".receipts"  # of the workers that have uploaded their checkpoint
        self.lease_holder = path / ".lease-holder"  # in the mirror: the last one on this node

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{_STEP}{step:06}"

    def synthetic_phase(self, start: int) -> Path:
        """Return the folder of the synthetic data of the phase that starts at this step."""
        return self.synthetic_data / f"{_STEP}{start:06}"

    def held_out(self, name: str) -> Path:
        """Return the file of the `valid` or `test` rows that data.hold_out took."""
        return self.held_out_sets / f"{name}.jsonl"

    def saved_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        return sorted(_by_step(self.checkpoints, CHECKPOINT_RECORD).values())

    def uploaded_steps(self) -> list[int]:
        """Return the steps that have any files in a bucket, even if their upload was cut short."""
        folders = transfers.children(self.checkpoints) if uri_of(self.path) else {}
        return sorted(_numbered(folders).values())

    def synthetic_phases(self) -> dict[Path, int]:
        """Return each folder of synthetic data, with the step at which its phase starts."""
        return _by_step(self.synthetic_data, HASHES)

    def has_work(self) -> bool:
        """Return whether the folder holds a checkpoint or a model, which must not be lost."""
        return bool(self.saved_steps()) or self.model.exists()

    def tracking_state(self) -> dict[str, Any]:
        """Read `tracking.json`. Any field may be missing, as when MLflow never answered."""
        return dict(read_json(self.tracking)) if self.tracking.is_file() else {}


def _by_step(parent: Path, record: str) -> dict[Path, int]:
    """Return the whole step folders in `parent`. In a bucket, those are the ones with a record."""
    if uri_of(parent):
        return steps_in([parent / file for file in transfers.listing(parent)], parent, record)
    return _numbered(parent.glob(f"{_STEP}*"))


def steps_in(files: Iterable[Path], parent: Path, record: str) -> dict[Path, int]:
    """Return the step folders in `parent` whose record is among the files, with their steps."""
    return _numbered(x.parent for x in files if x.name == record and x.parent.parent == parent)


def _numbered(folders: Iterable[Path]) -> dict[Path, int]:
    numbers = {x: x.name.removeprefix(_STEP) for x in folders if x.name.startswith(_STEP)}
    return {path: int(number) for path, number in numbers.items() if number.isdecimal()}


@dataclass(frozen=True)
class Rewarm:
    """The point at which the learning rate climbs again, in a run that was made longer."""

    step: int
    factor: float  # of train.learning_rate, at that step


@dataclass(frozen=True)
class RunRecord:
    """The content of `run.json`: what a command must match to resume the run."""

    action: str
    config: Config
    fingerprints: Mapping[str, str]  # hashes of its data and base model
    finished: bool
    data_version: int  # of the rules that read its data
    rewarm: Rewarm | None
    scaled: Mapping[str, Any]  # the defaults that were fitted to its data, by dotted key
    planned_steps: int | None = None  # the length that its phases are for, if not train.steps
    base_copy: str | None = None  # the folder of a base that was downloaded, or is a checkpoint's
    ended_from: int | None = None  # the length that it trained under, if it was ended at a save

    @property
    def base_folder(self) -> str | None:
        """Return the path that the run's base model is read from."""
        name = self.base_copy or self.config.base
        return name and str(mirror(name))

    def write(self, run: Path) -> None:
        fields = {
            "raymt": VERSION,
            "action": self.action,
            "finished": self.finished,
            "fingerprints": self.fingerprints,
            "data_version": self.data_version,
            "rewarm": vars(self.rewarm) if self.rewarm else None,
            "scaled": self.scaled,
            "planned_steps": self.planned_steps,
            "base_copy": self.base_copy,
            "ended_from": self.ended_from,
            "settings": to_tree(self.config),
        }
        write_record(RunFolder(run).record, FORMAT, fields)


def is_run(folder: Path) -> bool:
    return RunFolder(folder).record.is_file()


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder is a checkpoint, or is the place of one that is not there."""
    named = folder.parent == RunFolder(folder.parent.parent).checkpoints and folder.name.startswith(
        _STEP
    )
    return (named and not folder.exists()) or (folder / CHECKPOINT_RECORD).is_file()


def is_unfinished(folder: Path) -> bool:
    """Return whether the run's record says that it is unfinished.

    A damaged record counts as finished, since it should not stop a translation.
    """
    with suppress(RaymtError, *DAMAGE):
        return not read_record(RunFolder(folder).record, FORMAT)["finished"]
    return False


def read_run(run: Path) -> RunRecord:
    """Read `run.json`. A setting that it lacks gets the schema's default, and not a preset's."""
    path = RunFolder(run).record
    try:
        record = read_record(path, FORMAT)
        try:
            config = build(Config, record["settings"])
        except RaymtError as error:
            raise RaymtError(
                f"{path} is from raymt {record['raymt']}, and this is {VERSION}. Upgrade "
                f"raymt. {error}"
            ) from None
        return RunRecord(
            record["action"],
            config,
            dict(record["fingerprints"]),
            record["finished"],
            record.get("data_version", 1),  # format 1 lacks this and what follows
            Rewarm(**record["rewarm"]) if record.get("rewarm") else None,
            dict(record.get("scaled", {})),
            record.get("planned_steps"),
            record.get("base_copy"),
            record.get("ended_from"),
        )
    except DAMAGE as error:
        raise RaymtError(
            f"{path} is damaged ({error!r}). Restore it from a backup. The run cannot resume "
            "without it, but its model still translates."
        ) from None


@contextmanager
def locked(run: Path, patience: float) -> Iterator[None]:
    """Hold the run folder's lock, which the kernel frees when its holder dies.

    If another driver holds it, this fails at once. If the workers of a killed driver hold it while
    they save, this waits up to `patience` seconds. The file's content tells the two apart, which
    is why the `filelock` library, which empties the file, is not used here.
    """
    with _open_lock(run) as lock:
        deadline, told = time.monotonic() + patience, False
        while not _try_lock(lock):
            inherited = RunFolder(run).lock.stat().st_size > 0
            if not inherited or time.monotonic() > deadline:
                raise RaymtError(
                    f"Another run is writing to {run}. Wait for it, or choose another `output`."
                )
            if not told:
                told = True
                log.info("Waiting for the workers of a stopped job to save")
            time.sleep(0.2)
        lock.truncate(0)
        yield


@contextmanager
def free_lock(run: Path) -> Iterator[bool]:
    """Hold the run folder's lock for a block if nobody else does, and yield whether it was free."""
    with _open_lock(run) as lock:
        yield _try_lock(lock)


def inherit_lock(run: Path) -> BinaryIO | None:
    """Take the lock if the driver that held it is gone. It is held while the result stays open."""
    lock = _open_lock(run)
    if not _try_lock(lock):
        lock.close()
        return None
    with suppress(OSError):  # on a full disk, a new driver is then refused and does not wait
        lock.write(b"saving\n")
    return lock


def _open_lock(run: Path) -> BinaryIO:
    return RunFolder(run).lock.open("ab", buffering=0)


def _try_lock(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def optimiser_path(folder: Path, module: str) -> Path:
    """Return the file of a module's optimiser state in a checkpoint's folder."""
    return folder / "optimisers" / f"{module}.safetensors"


def prune_synthetic(run: Path, needed: Collection[int], guard: Guard | None = None) -> None:
    """Delete the pairs of all phases but those that start at the `needed` steps."""
    paths = RunFolder(run)
    for partial in paths.synthetic_data.glob(f"{PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)
    for folder, start in sorted(paths.synthetic_phases().items()):
        if start not in needed:
            discard_synthetic(folder, guard)


def discard_synthetic(folder: Path, guard: Guard | None = None) -> None:
    """Delete one phase's folder, but keep any file in it that raymt did not write."""

    def own(file: Path) -> object:
        return _SYNTHETIC_FILE.fullmatch(file.as_posix())

    transfers.remove_folder(folder, own, HASHES, guard)
    discard_folder(folder, own)


def synthetic_pairs(run: Path, phase_start: int, number: int) -> Pairs:
    """Return where the pairs of a phase's n-th synthesis lie, or will lie once they are made."""
    return synthetic_pairs_in(RunFolder(run).synthetic_phase(phase_start), number)


def synthetic_pairs_in(folder: Path, number: int) -> Pairs:
    """Return the paths of the n-th synthesis in a phase's folder, which may be a temporary one."""
    own = folder / str(number)
    return Pairs(own / "source", own / "target", own / "index")
