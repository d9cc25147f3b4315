"""Open the model that a config names as `base`, and pin one that could change under the run.

An alias can move, and a checkpoint can be pruned. So a run notes the version or the step that it
began with, and reads from a copy in the data cache, which every node can reach. So does any run
whose cache is in a bucket, since its nodes may share no disk.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.uris import is_uri, mirror, uri_of
from raymt.config.addresses import Address, is_address, parse_address
from raymt.config.convert import build, convert
from raymt.config.schema import TrackingSettings, cache_folder
from raymt.config.trees import Tree, section
from raymt.errors import RaymtError
from raymt.files import copy_file, files_in, new_folder, value_hash
from raymt.storage.bucket_model import download_model
from raymt.storage.model_folder import MANIFEST, StoredModel
from raymt.storage.run_folder import RunRecord, is_checkpoint

log = logging.getLogger(__name__)

# `tracking.registry.fetch_base`, which callers hand in, since planning may not import MLflow.
FetchBase = Callable[[Address, TrackingSettings, Path, Path], tuple[Path, Address]]


@dataclass(frozen=True)
class Base:
    """A run's base model."""

    model: StoredModel
    name: str  # what `base` is stored as: a path, or an address with the version's number
    is_copy: bool


def needs_copy(name: str) -> bool:
    """Return whether a stored `base` is read from a copy in the cache."""
    return is_address(name) or is_uri(name) or is_checkpoint(Path(name))


def open_base(tree: Tree, stored: RunRecord | None, fetch: FetchBase | None) -> Base:
    """Open a config's base model. `stored` is the run to resume, which keeps its own base."""
    base = _open(tree, stored, fetch)
    if base.is_copy:
        transfers.send_folder(base.model.folder, MANIFEST)
    return base


def _open(tree: Tree, stored: RunRecord | None, fetch: FetchBase | None) -> Base:
    given = convert(str, tree["base"], "base")
    if stored and stored.base_copy and (pinned := stored.config.base) and _covers(given, pinned):
        if given != pinned:
            log.info("The base is still the one that this run began with.")
        given = pinned
        transfers.fetch_folder(mirror(stored.base_copy), MANIFEST)
        with suppress(RaymtError):
            (copy := StoredModel(mirror(stored.base_copy))).verify()
            if copy.folder.is_relative_to(_copies(tree)):
                return Base(copy, given, is_copy=True)
            return Base(_copied(copy, _copies(tree)), given, is_copy=True)
    if fetch and is_address(given):
        tracking = build(TrackingSettings, tree.get("tracking") or {}, "tracking")
        folder, version = fetch(parse_address(given), tracking, _output(tree), _copies(tree))
        return Base(StoredModel(folder), str(version), is_copy=True)
    if is_uri(given):
        folder, origin = download_model(given)
        return Base(_copied(StoredModel(folder), _copies(tree)), origin, is_copy=True)
    model = StoredModel(given)
    if model.snapshot:
        return Base(_copied(model, _copies(tree)), str(model.origin), is_copy=True)
    if uri_of(_copies(tree)):
        return Base(_copied(model, _copies(tree)), given, is_copy=True)
    return Base(model, given, is_copy=False)


def _covers(given: str, pinned: str) -> bool:
    """Return whether `given` is `pinned`, or is an alias or a run that may once have meant it."""
    if is_address(given) and is_address(pinned):
        new, old = parse_address(given), parse_address(pinned)
        return new == old or (new.alias is not None and new.name == old.name)
    return Path(given) in (Path(pinned), Path(pinned).parent.parent)


def _copied(model: StoredModel, copies: Path) -> StoredModel:
    """Return a lasting copy of a model, and make it if need be."""
    folder = copies / f"{model.id}-{value_hash(repr(model.manifest))[:8]}"
    with suppress(RaymtError):
        (copy := StoredModel(folder)).verify()
        return copy
    shutil.rmtree(folder, ignore_errors=True)
    with new_folder(folder) as partial:
        for file in files_in(model.folder):
            copy_file(model.folder / file, partial / file)
    return StoredModel(folder)


def _output(tree: Tree) -> Path:
    return mirror(convert(str, tree.get("output"), "output"))


def _copies(tree: Tree) -> Path:
    cache = section(tree, "data").get("cache")
    return cache_folder(_output(tree), cache and convert(str, cache, "data.cache")) / "models"
