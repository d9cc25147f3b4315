"""Local paths, atomic writes of files and folders, and content hashes."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raymt.errors import RaymtError, is_disk_full
from raymt.version import VERSION

PARTIAL = ".partial-"  # starts the name of a folder that is being written or deleted

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")  # pathlib turns :// into :/


def require_local(path: str | os.PathLike[str]) -> None:
    """Refuse a URI, which would be taken for a folder with an odd name."""
    if uri := _URI.match(os.fspath(path)):
        raise RaymtError(
            f"raymt cannot use an address that starts with {uri[1]}:// here. Give a path on a "
            "disk that this machine has mounted."
        )


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return a user's path as an absolute one, with `~` expanded and links left unresolved."""
    require_local(path)
    return Path(os.path.abspath(os.path.expanduser(path)))


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make a full-disk error in the block name `path`, and not a temporary file or none at all."""
    try:
        yield
    except OSError as error:
        name = error.filename
        if is_disk_full(error) and (not name or absolute(str(name)).is_relative_to(path.parent)):
            error.filename = os.path.abspath(path)
        raise


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_hash(*values: object) -> str:
    """Return a SHA-256 of JSON values, which unlike `hash` is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def seed_of(*values: object) -> int:
    """Derive a 63-bit random seed from JSON values, such as the run's seed and a module's name."""
    return int(value_hash(*values)[:16], 16) >> 1


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically: it replaces the old one only once its content is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing_to(path), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, so that it outlasts a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode())


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def cached_json(folder: Path | None, inputs: object, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, cached as JSON in `folder` under these inputs and raymt's version.

    With no folder, nothing is cached.
    """
    if folder is None:
        return compute()
    path = folder / f"{value_hash(VERSION, inputs)[:32]}.json"
    with suppress(OSError, ValueError):
        return read_json(path)
    write_json(path, value := compute())
    return value


def free_folder(output: str | os.PathLike[str]) -> Path:
    """Return a user's output path, after checking that `new_folder` can put a folder there."""
    folder = absolute(output).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RaymtError(f"The output {output} already exists. Give a new or empty folder.")
    if folder.exists() and (folder.samefile(".") or folder.is_mount()):
        raise RaymtError(
            f"{output} is the working folder or a mount point. Give a new folder inside it."
        )
    return folder


@contextmanager
def new_folder(path: Path, alone: bool = False) -> Iterator[Path]:
    """Create a folder atomically: yield a temporary one to fill, and then rename it to `path`.

    If two writers race, the first one's folder stays. That is an error only for a writer that
    expects to be `alone`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        writing_to(path),
        tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as scratch,
    ):
        # One level down, so that the folder gets the user's permissions and not private ones.
        folder = Path(scratch) / "new"
        folder.mkdir()
        yield folder
        for made in (*folder.rglob("*"), folder):
            sync(made)
        try:
            folder.rename(path)
        except OSError:
            if alone or not path.is_dir():
                raise


def discard_folder(folder: Path, own: Callable[[Path], object]) -> None:
    """Delete a folder that raymt wrote, but keep any files that someone else put in it.

    `own` says whether a relative path is one of raymt's. Other files stay in a `kept-from-` folder
    beside it. The folder is renamed first, so that a kill never leaves half of it under its name.
    """
    if not folder.is_dir():
        return
    files = files_in(folder)
    if all(map(own, files)):
        shutil.rmtree(folder.rename(folder.with_name(f"{PARTIAL}{uuid.uuid4().hex}")))
        return
    kept = folder.rename(folder.with_name(f"kept-from-{folder.name}-{uuid.uuid4().hex[:6]}"))
    for file in filter(own, files):
        (kept / file).unlink()
    for inner, _, _ in os.walk(kept, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)


def files_in(folder: Path) -> list[Path]:
    """Return the paths of all files and links under a folder, relative to it."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder) for path in found)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file and flush the copy to disk. A full-disk error names the target."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with writing_to(target):
        try:
            shutil.copyfile(source, target)
        except OSError as error:
            error.filename = None if is_disk_full(error) else error.filename  # it names the source
            raise
        sync(target)


@contextmanager
def probe_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder inside `folder`, for testing that it can be written and shared.

    It is removed afterwards, along with any parent folders that were created for it.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".probe-", dir=folder) as scratch:
            (Path(scratch) / "mark").mkdir()
            Path(scratch).chmod(0o755)
            yield Path(scratch) / "mark"
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()
