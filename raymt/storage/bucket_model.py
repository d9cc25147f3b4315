"""Download a model, an export, a run or a checkpoint from a bucket into a cache."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.uris import mirror, name_of
from raymt.environment import user_cache
from raymt.errors import RaymtError
from raymt.files import file_hash, new_folder, value_hash
from raymt.records import DAMAGE, read_record
from raymt.storage.bucket_run import own_files
from raymt.storage.model_folder import EXPORT
from raymt.storage.run_folder import CHECKPOINT_RECORD, FORMAT, MANIFEST, RunFolder, steps_in

log = logging.getLogger(__name__)

_RUN = RunFolder(Path())  # the paths inside any run
_TRIES = 3  # a run that is training may prune a checkpoint or replace its model meanwhile
_DAMAGED = ".damaged"  # marks a download of a checkpoint that cannot be used


def download_model(uri: str | os.PathLike[str]) -> tuple[Path, str]:
    """Return a local folder for a model's URI, and the URI of the model or checkpoint that it has.

    The bucket is listed each time, so new content gives another folder. A folder never changes.
    """
    for _ in range(_TRIES):
        with suppress(FileNotFoundError):
            return _download(mirror(uri))
    raise RaymtError(f"{uri} keeps changing while it is read. Wait, or name one checkpoint.")


def _download(place: Path) -> tuple[Path, str]:
    """Download what a mirrored path names. A run's damaged checkpoint gives way to an older one."""
    root = _root_of(place)
    inside, objects = place.relative_to(root), transfers.listing(root)
    while True:
        origin, files = _choose(root, inside, objects)
        folder = _cached(root, origin, files, objects)
        objects.pop(origin / CHECKPOINT_RECORD, None)
        if origin == inside or not (folder / _DAMAGED).exists() or not _steps(objects):
            return folder / inside, name_of(root / origin)
        log.warning("The checkpoint %s is damaged, and is skipped.", root / origin)


def _root_of(place: Path) -> Path:
    """Return the run whose model or checkpoint a path names, or else the path itself."""
    if place.parent.name == _RUN.checkpoints.name:
        run = place.parent.parent
    elif place.name == _RUN.model.name:
        run = place.parent
    else:
        return place
    return run if transfers.version_of(RunFolder(run).record) else place


def _choose(root: Path, inside: Path, objects: dict[Path, str]) -> tuple[Path, dict[Path, Path]]:
    """Return where in `root` the weights come from, and the object of each file that is needed."""
    if _RUN.record not in objects:
        if objects.keys() & {Path(MANIFEST), Path(EXPORT)}:
            return inside, {file: root / file for file in objects}
        problem = f"has no {MANIFEST}" if objects else "does not exist"
        raise RaymtError(
            f"{root / inside} {problem}. Give the URI of a run, a model or a checkpoint."
        )
    files = own_files(root, objects)
    if inside in (Path(), _RUN.model) and _RUN.model / MANIFEST in files:
        return inside, files
    origin = _checkpoint(root, objects, inside)
    files = {file: x for file, x in files.items() if _RUN.model not in file.parents}
    saved = (file for file in objects if origin in file.parents and _is_needed(file))
    return origin, files | {file: root / file for file in saved}


def _cached(root: Path, origin: Path, files: dict[Path, Path], objects: dict[Path, str]) -> Path:
    """Return the cache's folder for this version of the files, and download them if it is new.

    The folder is marked if `origin` is a damaged checkpoint.
    """
    versions = _versions(root, files, objects)
    key = value_hash(name_of(root), versions)[:16]
    folder = user_cache() / "raymt" / "models" / key / root.name
    if not folder.exists():
        log.info("Downloading %s", root / origin)
        with new_folder(folder) as partial:
            transfers.side_by_side(
                lambda file: transfers.download(name_of(files[file]), partial / file), files
            )
            if _versions(root, files, transfers.listing(root)) != versions:
                raise FileNotFoundError
            if origin.parent == _RUN.checkpoints and not _is_whole(partial / origin):
                (partial / _DAMAGED).touch()
    return folder


def _versions(
    root: Path, files: dict[Path, Path], objects: dict[Path, str]
) -> dict[str, str | None]:
    """Return the files' versions, except for a run's logs, which grow while its model stays."""
    lasting = files.keys() - {_RUN.events, _RUN.tracking}
    return {str(file): objects.get(files[file].relative_to(root)) for file in lasting}


def _steps(objects: Collection[Path]) -> dict[Path, int]:
    return steps_in(objects, _RUN.checkpoints, CHECKPOINT_RECORD)


def _is_whole(checkpoint: Path) -> bool:
    """Return whether a downloaded checkpoint's weights have the hashes in its record."""
    with suppress(*DAMAGE):
        hashes = read_record(checkpoint / CHECKPOINT_RECORD, FORMAT)["files"].items()
        return all(file_hash(checkpoint / x) == sha for x, sha in hashes if _is_needed(Path(x)))
    return False


def _is_needed(file: Path) -> bool:
    return "optimisers" not in file.parts


def _checkpoint(run: Path, objects: Collection[Path], given: Path) -> Path:
    """Return the relative path of the checkpoint that is named, or else of the run's newest."""
    steps = _steps(objects)
    if given in steps:
        return given
    if not steps:
        raise RaymtError(
            f"The run {run} has no model yet, and no checkpoint. Wait for its first one, or "
            "repeat its command if it has stopped."
        )
    if given != Path():
        raise RaymtError(
            f"{run / given} does not exist. Give the run, or one of its checkpoints, such as "
            f"{run / max(steps)}."
        )
    return max(steps, key=steps.__getitem__)
