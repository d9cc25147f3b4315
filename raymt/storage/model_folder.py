"""The model folder: its `manifest.json`, its files, and the directions that it serves.

Each file is checked against the manifest as it is read. docs/reference/formats.md describes them.
"""

import copy
import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import Tensor

from raymt.buckets import transfers
from raymt.buckets.uris import uri_of
from raymt.config.convert import build
from raymt.config.schema import DecodeSettings, ModelSettings
from raymt.data.vocabulary import Vocabulary
from raymt.errors import RaymtError
from raymt.files import absolute, file_hash, value_hash
from raymt.languages import Direction, all_directions, check_codes, direction_name, require_known
from raymt.messages import warn_once
from raymt.model.adapters import tuned_directions
from raymt.model.architectures import build_architecture
from raymt.model.origin import Origin
from raymt.model.parameters import load_flat, unflatten
from raymt.records import DAMAGE, Record, read_record, write_record
from raymt.storage.run_folder import MANIFEST as MANIFEST
from raymt.storage.run_folder import RunFolder, is_checkpoint, is_run, is_unfinished
from raymt.storage.snapshot import Snapshot, take_snapshot

log = logging.getLogger(__name__)

FORMAT = 2

_SAFE_NAME = re.compile(r"[\w-]+(/[\w-]+)*", re.ASCII)
ModelPath = str | os.PathLike[str]
EXPORT = "raymt.json"  # in an export, in place of a manifest


@dataclass(frozen=True)
class Trained:
    """A task of the model's training: supervised, denoise, copy, pivot or back-translation."""

    source: str
    target: str
    kind: str


@dataclass(frozen=True)
class StoredVocabulary:
    size: int
    sha256: str


@dataclass(frozen=True)
class SourceLengths:
    """The lengths of a language's training sentences, in pieces.

    The model has never seen longer input, so that is split before it is translated.
    """

    usual: int  # the 99th percentile, for information
    longest: int


@dataclass(frozen=True)
class Ancestor:
    """One step in the model's history; the last is the model itself."""

    action: str  # train, import, add-language, finetune or merge
    model: str  # the id of the model that the step made


@dataclass(frozen=True)
class Manifest:
    """A model's settings, tasks and history, and the hash of each of its files."""

    languages: tuple[str, ...]
    model: ModelSettings
    decode: DecodeSettings
    trained: tuple[Trained, ...]
    modules: dict[str, str]  # name to SHA-256
    vocabularies: dict[str, StoredVocabulary]
    lengths: dict[str, SourceLengths]  # by language
    lineage: tuple[Ancestor, ...]
    vocab_size: int  # the settings that a later language's vocabulary takes by default
    vocab_type: str
    augmented: tuple[str, ...] = ()  # the modules that were trained to copy stand-ins
    tuned: dict[str, int] = field(default_factory=dict)  # directions' and domains' adapters: widths
    origin: Origin | None = None  # of a model that was imported, or that descends from one
    stale_adapters: tuple[str, ...] = ()  # domain adapters whose underlying modules have changed

    @property
    def id(self) -> str:
        """Return the model's id, which is a hash of its weights and vocabularies alone."""
        return value_hash(self.modules, {k: v.sha256 for k, v in self.vocabularies.items()})[:16]

    def with_ancestor(self, action: str) -> "Manifest":
        """Return this manifest with `action`, which made the model, added to its lineage."""
        step = Ancestor(action, self.id)
        return dataclasses.replace(self, lineage=(*self.lineage, step))

    @property
    def files(self) -> dict[Path, str]:
        """Return the hash of each module and vocabulary, by its path inside the model folder."""
        modules = {module_path(Path(), name): sha for name, sha in self.modules.items()}
        vocabularies = self.vocabularies.items()
        return modules | {vocabulary_path(Path(), name): v.sha256 for name, v in vocabularies}

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST, FORMAT, dataclasses.asdict(self))


def stored_decode(record: Record, path: Path) -> DecodeSettings:
    """Read a record's decoding settings. A user may edit them, so an error names the file."""
    try:
        return build(DecodeSettings, record["decode"], "decode")
    except RaymtError as error:
        raise RaymtError(f"In {path}: {error}") from None


def read_manifest(folder: Path) -> Manifest:
    """Read and check the manifest of a model folder."""
    path = folder / MANIFEST
    try:
        return _parse_manifest(read_record(path, FORMAT), path)
    except DAMAGE as error:
        raise RaymtError(f"{path} is damaged ({error!r}). Copy the model again.") from None


def _parse_manifest(tree: Record, path: Path) -> Manifest:
    manifest = Manifest(
        languages=tuple(tree["languages"]),
        model=build(ModelSettings, tree["model"], "model"),
        decode=stored_decode(tree, path),
        trained=tuple(Trained(**item) for item in tree["trained"]),
        modules=dict(tree["modules"]),
        vocabularies={k: StoredVocabulary(**v) for k, v in tree["vocabularies"].items()},
        lengths={k: SourceLengths(**v) for k, v in tree["lengths"].items()},
        lineage=tuple(Ancestor(**item) for item in tree["lineage"]),
        vocab_size=tree["vocab_size"],
        vocab_type=tree["vocab_type"],
        augmented=tuple(tree.get("augmented", ())),
        tuned={name: int(width) for name, width in dict(tree.get("tuned", {})).items()},
        origin=Origin.from_dict(tree["origin"]) if tree.get("origin") else None,
        stale_adapters=tuple(tree.get("stale_adapters", ())),
    )
    if (manifest.origin is None) == (manifest.model.architecture == "imported"):
        raise ValueError("its origin does not fit its architecture")
    check_codes(manifest.languages)
    # Names become paths, and must stay inside the folder.
    if not all(map(_SAFE_NAME.fullmatch, [*manifest.modules, *manifest.vocabularies])):
        raise ValueError("a module or vocabulary has an unsafe name")
    if not {*manifest.stale_adapters} <= manifest.tuned.keys() <= manifest.modules.keys():
        raise ValueError("an adapter is not among the modules")
    return manifest


def module_path(folder: Path, module: str) -> Path:
    return folder / "modules" / f"{module}.safetensors"


def vocabulary_path(folder: Path, name: str) -> Path:
    return folder / "vocabularies" / f"{name}.model"


def find_model(path: ModelPath) -> Path:
    """Return the model folder or the checkpoint that a path stands for.

    A run folder stands for its model or, until it has one, for its newest checkpoint.
    """
    folder = absolute(path)
    if (folder / MANIFEST).is_file() or is_checkpoint(folder):
        return folder
    if (RunFolder(folder).model / MANIFEST).is_file():
        if is_unfinished(folder):
            log.warning("The run %s is unfinished. Using the model that it last completed.", path)
        return RunFolder(folder).model
    if is_run(folder):
        if saved := RunFolder(folder).saved_steps():
            return RunFolder(folder).checkpoint(saved[-1])
        raise RaymtError(
            f"The run {path} has no model yet, and no checkpoint. Wait for its first one, or "
            "repeat its command if it has stopped."
        )
    if (folder / EXPORT).is_file():
        raise RaymtError(
            f"{path} is an export, which can only be translated with, evaluated and described. "
            "Give the folder of the model that it was exported from."
        )
    if is_run(folder.parent) and (saved := RunFolder(folder.parent).saved_steps()):
        newest = RunFolder(folder.parent).checkpoint(saved[-1])
        raise RaymtError(f"{path} is not a model. Give its run, or a checkpoint such as {newest}.")
    problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
    raise RaymtError(f"{path} {problem}. Give a run folder, or the model folder inside one.")


def _manifest_of(snapshot: Snapshot) -> Manifest:
    """Complete the run's outline with a checkpoint's hashes, and the tasks that it had reached."""
    outline = snapshot.outline
    manifest = _parse_manifest(outline.manifest, RunFolder(snapshot.run).outline)
    tasks = zip(manifest.trained, outline.starts, strict=True)
    return dataclasses.replace(
        manifest,
        modules={n: snapshot.hashes[module_path(Path(), n).as_posix()] for n in manifest.modules},
        trained=tuple(task for task, start in tasks if start < snapshot.step),
    ).with_ancestor(outline.action)


class StoredModel:
    """A trained model on disk. Opening a model folder reads only its manifest.

    For a checkpoint, `folder` is a temporary model folder that lasts as long as this object, so
    that training can prune the checkpoint meanwhile. `origin` is the folder that the user knows.

    `supervised` has the directions that it had parallel data for. `sources` and `targets` are the
    languages whose encoder and whose decoder some task has trained. `domains` has the directions
    that each domain has adapters for.
    """

    def __init__(self, path: ModelPath) -> None:
        self.folder = self.origin = find_model(path)
        self.snapshot: Snapshot | None = None
        if not (self.folder / MANIFEST).is_file():
            self.snapshot = take_snapshot(absolute(path))
            self.folder, self.origin = self.snapshot.folder, self.snapshot.checkpoint
            _manifest_of(self.snapshot).write(self.folder)
        self.manifest = manifest = read_manifest(self.folder)
        self.id, self.languages, self.decode = manifest.id, manifest.languages, manifest.decode
        sizes = {name: stored.size for name, stored in manifest.vocabularies.items()}
        # Every vocabulary that raymt trains has the same special ids, and the origin has the rest.
        architecture = build_architecture(
            manifest.model, self.languages, sizes, origin=manifest.origin
        )
        self.architecture = architecture.with_tuned(manifest.tuned, None)
        tuned = tuned_directions(manifest.tuned)
        self.domains = {name: directions for name, directions in tuned.items() if name}
        self.supervised = {(t.source, t.target) for t in manifest.trained if t.kind == "supervised"}
        self.sources = {task.source for task in manifest.trained}
        self.targets = {task.target for task in manifest.trained}

    def in_domain(self, domain: str | None) -> "StoredModel":
        """Return this model with a domain's adapters in use, in the directions that have them."""
        if domain is not None and domain not in self.domains:
            known = f"Its domains are: {', '.join(self.domains)}."
            cure = known if self.domains else "`raymt finetune` with train.adapter=NAME adds one."
            raise RaymtError(f"The model has no domain '{domain[:60]}'. {cure}")
        other = copy.copy(self)
        other.architecture = self.architecture.with_tuned(self.manifest.tuned, domain)
        return other

    @property
    def domain(self) -> str | None:
        return self.architecture.domain

    def require_domain(self, legs: Sequence[Direction]) -> None:
        """Refuse a translation for which the chosen domain has no adapters, or stale ones."""
        if self.domain and set(legs).isdisjoint(own := self.domains[self.domain]):
            raise RaymtError(
                f"The domain {self.domain} has no adapters for {legs[0][0]}-{legs[-1][1]}, "
                f"only for {', '.join(map(direction_name, own))}. Leave out the domain."
            )
        stale = tuned_directions(self.manifest.stale_adapters).get(self.domain, ())
        if leg := next((leg for leg in legs if leg in stale), None):
            raise RaymtError(
                f"The adapters of the domain {self.domain} for {direction_name(leg)} are stale: "
                "a later fine-tune changed the modules beneath them. Train them again with `raymt "
                f"finetune` and train.adapter={self.domain}, or leave out the domain."
            )

    @property
    def run(self) -> Path | None:
        """Return the run folder that the model or checkpoint lies in, if there is one."""
        folder = self.snapshot.run if self.snapshot else self.folder.parent
        return folder if is_run(folder) else None

    def module_file(self, module: str) -> Path:
        """Return the path of a module's weights, after checking the file's hash."""
        return checked_file(module_path(self.folder, module), self.manifest.modules[module])

    def vocabulary_file(self, name: str) -> Path:
        """Return the path of a SentencePiece model, after checking the file's hash."""
        return checked_file(
            vocabulary_path(self.folder, name), self.manifest.vocabularies[name].sha256
        )

    def verify(self) -> None:
        """Check the hash of every module and vocabulary."""
        for module in self.manifest.modules:
            self.module_file(module)
        for name in self.manifest.vocabularies:
            self.vocabulary_file(name)

    def tensors(self, module: str) -> dict[str, Tensor]:
        """Load a module's weights, by parameter name."""
        layout = self.architecture.layout(module)
        return unflatten(load_flat(self.module_file(module), layout), layout)

    def vocabulary(self, name: str) -> Vocabulary:
        return Vocabulary.load(self.vocabulary_file(name))

    def is_direct(self, direction: Direction) -> bool:
        """Return whether the model has a trained encoder and decoder for the direction."""
        return (
            direction[0] in self.sources
            and direction[1] in self.targets
            and self.architecture.has(direction)
            and self.architecture.modules(direction) <= self.manifest.modules.keys()
        )

    def warn_of_untrained_prompt(self, leg: Direction) -> None:
        """Warn if an added language's encoder has never been asked for the leg's target."""
        if not (origin := self.manifest.origin) or self.kind(leg) == "supervised":
            return
        if origin.lacks_prompt(leg, (task[:2] for task in self._tasks)):
            warn_once(
                f"{direction_name(leg)} may come out in the wrong language: this model's encoder "
                f"chooses the target, and that of {leg[0]} was never trained for {leg[1]}. To "
                "teach it, run `raymt finetune` with train.adapter=direction on such pairs."
            )

    def knows_stand_ins(self, leg: Direction) -> bool:
        """Return whether all of a leg's modules were trained with `train.augment`."""
        return self.architecture.modules(leg) <= self._augmented

    @cached_property
    def _augmented(self) -> frozenset[str]:
        return frozenset(self.manifest.augmented)

    def hub(self, direction: Direction) -> str | None:
        """Return the first language to pivot through with both legs supervised, or None."""
        source, target = direction
        hubs = (
            code
            for code in self.manifest.languages
            if (source, code) in self.supervised and (code, target) in self.supervised
        )
        return next(hubs, None)

    def legs(self, direction: Direction, via: str | None = None) -> list[Direction]:
        """Return the one or two translations that serve a direction.

        There are two if `via` names a pivot, or if the model has no direct path but has a hub.
        """
        source, target = direction
        for code in (source, target, via):
            if code is not None:
                require_known(code, self.manifest.languages)
        if source == target:
            raise RaymtError(f"The source and the target are both '{source}'. Give two languages.")
        if via is not None and via not in direction:
            return self.legs((source, via)) + self.legs((via, target))
        if self.is_direct(direction):
            return [direction]
        if hub := self.hub(direction):
            return [(source, hub), (hub, target)]
        if not self.architecture.has(direction):
            raise RaymtError(
                f"The imported model cannot translate {source}-{target}. `raymt info` lists its "
                "directions."
            )
        if source not in self.sources:
            missing = f"the encoder of {source}"
        elif target not in self.targets:
            missing = f"the decoder of {target}"
        else:
            missing = "a model for this pair, or for its two legs through one pivot,"
        raise RaymtError(
            f"Cannot translate {source}-{target}: {missing} was never trained. `raymt info` lists "
            "the directions, and `raymt add-language` trains what is missing."
        )

    @cached_property
    def directions(self) -> list[Direction]:
        """Return every direction that the model can serve, directly or through a hub."""
        pairs = all_directions(self.manifest.languages)
        return [pair for pair in pairs if self.is_direct(pair) or self.hub(pair)]

    def modules_of(self, direction: Direction) -> set[str]:
        """Return the modules that translating a direction uses, on both legs if it has two."""
        return {name for leg in self.legs(direction) for name in self.architecture.modules(leg)}

    def kind(self, direction: Direction) -> str:
        """Return supervised if the model or its chosen domain had parallel data, else zero-shot."""
        tuned = self.domains[self.domain] if self.domain else ()
        return "supervised" if direction in self.supervised or direction in tuned else "zero-shot"

    def bridge(self, direction: Direction) -> str | None:
        """Return the bridge that a zero-shot direction had in training, or None if supervised."""
        if self.kind(direction) == "supervised":
            return None
        if (*direction, "pivot") in self._tasks:
            return "pivot"
        return "denoise" if any((c, c, "denoise") in self._tasks for c in direction) else "none"

    @cached_property
    def _tasks(self) -> set[tuple[str, str, str]]:
        return {(task.source, task.target, task.kind) for task in self.manifest.trained}


def checked_file(path: Path, expected: str) -> Path:
    """Return the path, if the file is there and has the `expected` SHA-256."""
    if uri_of(path) and not (path.is_file() and file_hash(path) == expected):
        with suppress(FileNotFoundError):
            transfers.fetch(path)
    if not path.is_file():
        raise RaymtError(f"The model is incomplete: {path} is missing. Copy the model again.")
    if file_hash(path) != expected:
        raise RaymtError(
            f"{path} is damaged: its hash is not the manifest's. Copy the model again."
        )
    return path
