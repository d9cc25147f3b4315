"""Copy files between a bucket and this node's mirror. A path outside the mirror is left alone.

The bucket is the truth, and the mirror is a cache of it. Each copy has a stamp that says which
version of the object it is, so a file is transferred only if either side has changed since.
"""

import errno
import fcntl
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, as_completed
from contextlib import contextmanager, suppress
from contextvars import copy_context
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from raymt.buckets import fencing
from raymt.buckets.store import StoreError, call
from raymt.buckets.uris import uri_of
from raymt.environment import user_cache
from raymt.errors import RaymtError, describe
from raymt.files import files_in, sync, value_hash, writing_to

Guard = fencing.Guard

_AT_ONCE = 4  # files in transfer, each of which may go in several parts


def listing(folder: Path) -> dict[Path, str]:
    """Return the version of every object under a mirrored folder, by its relative path."""
    uri = _uri(folder)
    try:
        found = call(uri, lambda system, path: system.find(path, detail=True))
    except FileNotFoundError:
        raise _no_bucket(uri) from None
    prefix = f"{uri.partition('://')[2]}/"
    keys = {key.removeprefix(prefix): x for key, x in found.items() if key.startswith(prefix)}
    # A key may be anything, such as a console's "folder/" marker, or a way out of the mirror.
    return {
        Path(key): _version(facts)
        for key, facts in keys.items()
        if not {"", ".", ".."} & set(key.split("/"))
    }


def children(folder: Path) -> dict[Path, bool]:
    """Return what lies directly in a mirrored folder's bucket, and whether each is a file."""
    uri = _uri(folder)
    try:
        found = call(uri, lambda system, path: system.ls(path, detail=True))
    except FileNotFoundError:
        return {}
    prefix = f"{uri.partition('://')[2]}/"
    inside = (x for x in found if x["name"].startswith(prefix))
    names = {x["name"].removeprefix(prefix).rstrip("/"): x["type"] == "file" for x in inside}
    return {folder / name: file for name, file in names.items() if name not in ("", ".", "..")}


def matching(pattern: Path, files: bool = True) -> list[Path]:
    """Return the objects that a mirrored path names, in order. Its only wildcard is `*`."""
    if "*" not in str(pattern):
        return [pattern] if not files or version_of(pattern) else []
    name = pattern.name.replace("[", "[[]")
    return sorted(
        path
        for folder in matching(pattern.parent, files=False)
        for path, is_file in children(folder).items()
        if is_file == files and fnmatchcase(path.name, name)
        if name.startswith(".") or not path.name.startswith(".")
    )


def version_of(file: Path) -> str | None:
    """Return a text that changes with a mirrored file's object, or None if there is no object."""
    with suppress(FileNotFoundError):
        facts = call(_uri(file), lambda system, path: system.info(path))
        return _version(facts) if facts["type"] == "file" else None
    return None


def fetch(file: Path, version: str | None = None) -> Path:
    """Bring a file up to date with its object, whose `version` may be known, and return it."""
    if not (uri := uri_of(file)):
        return file
    if not (version := version or version_of(file)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)
    try:
        with _stamp(file) as stamp:
            if stamp.read_text() != _state(file, version):
                download(uri, file)
                stamp.write_text(_state(file, version))
    except FileNotFoundError:
        raise
    except OSError as error:  # this disk's fault, which must not pass for damage to the object
        raise RaymtError(f"Cannot keep a copy of {uri}: {describe(error)}") from None
    return file


def download(uri: str, file: Path) -> None:
    """Copy an object to a file, which appears only once it is whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        with writing_to(file):
            partial.touch()  # so that this disk's refusal is not taken for the store's
            call(uri, lambda system, path: system.get_file(path, str(partial)))
            sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def send(file: Path, version: str | None = None) -> None:
    """Upload a file, unless its object is the same. That object's `version` may be known."""
    if uri_of(file):
        with _stamp(file) as stamp:
            known = stamp.read_text()
            if not known or known != _state(file, version or version_of(file)):
                upload(file, file)
                stamp.write_text(_state(file, version_of(file)))


def upload(file: Path, target: Path) -> None:
    """Copy a file to the object that the mirrored `target` stands for."""
    file.stat()  # so that its absence is not taken for the bucket's
    if guard := fencing.get_guard(target):
        return fencing.put_object(target, file, guard)
    try:
        call(_uri(target), lambda system, path: system.put_file(str(file), path))
    except FileNotFoundError:
        raise _no_bucket(_uri(target)) from None


def write(file: Path, content: bytes, new: bool = False, timeout: float | None = None) -> None:
    """Store a small object and keep no copy. If it must be `new`, raise FileExistsError if not.

    `timeout` limits the whole call in seconds, the client's own retries included.
    """
    if guard := fencing.get_guard(file):
        assert not new and timeout is None, file
        return fencing.put_object(file, content, guard)
    mode = "create" if new else "overwrite"
    try:
        call(
            _uri(file),
            lambda system, path: system.pipe_file(path, content, mode=mode, timeout=timeout),
            urgent=timeout is not None,
        )
    except FileNotFoundError:
        raise _no_bucket(_uri(file)) from None


def read(file: Path, timeout: float | None = None) -> bytes | None:
    """Return a small object's content and keep no copy, or return None if there is none.

    `timeout` limits the whole call in seconds, the client's own retries included.
    """
    with suppress(FileNotFoundError):
        content = call(
            _uri(file),
            # Given a range, the client does not request the object's size first.
            lambda system, path: system.cat_file(path, start=0, timeout=timeout),
            urgent=timeout is not None,
        )
        return bytes(content)
    return None


def fetch_folder(folder: Path, record: str | None = None) -> bool:
    """Fetch all of a folder's objects, and return whether the bucket has the folder.

    If `record` is named, the folder counts only once that file, which is sent last, is there.
    """
    versions = listing(folder) if uri_of(folder) else {}
    if not versions or (record and Path(record) not in versions):
        return False
    side_by_side(lambda file: fetch(folder / file, versions[file]), versions)
    return True


def send_folder(folder: Path, record: str | None = None) -> None:
    """Send all of a folder's files, and its `record` only once the others have arrived."""
    if uri_of(folder):
        versions, files = listing(folder), files_in(folder)
        for last in (False, True):
            group = [file for file in files if (str(file) == record) == last]
            side_by_side(lambda file: send(folder / file, versions.get(file, "none")), group)


def remove(files: Iterable[Path]) -> None:
    """Delete the objects that these files stand for. The mirror's copies are the caller's."""

    def delete(file: Path) -> None:
        if guard := fencing.get_guard(file):
            fencing.delete_object(file, guard)
        else:
            with suppress(FileNotFoundError):
                call(_uri(file), lambda system, path: system.rm_file(path))
        _stamp_path(file).unlink(missing_ok=True)

    side_by_side(delete, filter(uri_of, files))


def remove_folder(
    folder: Path,
    own: Callable[[Path], object] = bool,
    record: str | None = None,
    guard: Guard | None = None,
) -> None:
    """Delete a folder's objects, its `record` first. Those that are not raymt's `own` stay.

    `guard` is called after the listing, so nothing that was written after its check is deleted.
    """
    files = list(filter(own, listing(folder))) if uri_of(folder) else []
    if files and guard:
        guard()
    for first in (True, False):
        remove(folder / file for file in files if (str(file) == record) == first)


@contextmanager
def probe_object(folder: Path) -> Iterator[Path]:
    """Yield a temporary object in a mirrored folder, for testing that the bucket can be used."""
    write(probe := folder / f".probe-{uuid.uuid4().hex}", b"probe")
    try:
        yield probe
    finally:
        remove([probe])


def side_by_side[T](transfer: Callable[[T], object], items: Iterable[T]) -> None:
    """Do a transfer for each item, a few at a time. The first error ends it."""
    left = deque(items)

    def work() -> None:
        while True:
            try:
                item = left.popleft()
            except IndexError:
                return
            transfer(item)

    try:
        for thread in as_completed([in_background(work) for _ in range(min(_AT_ONCE, len(left)))]):
            thread.result()
    finally:
        left.clear()


def in_background(work: Callable[[], None]) -> Future[None]:
    """Start `work` on a daemon thread, which inherits the caller's context and so its fence."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return outcome


def _uri(path: Path) -> str:
    uri = uri_of(path)
    assert uri, path
    return uri


def _version(facts: dict[str, Any]) -> str:
    return f"{facts['size']} {str(facts.get('ETag') or facts.get('generation')).strip(chr(34))}"


def _state(file: Path, version: str | None) -> str:
    """Return what a stamp holds: the object's version, and the copy's size and time."""
    with suppress(FileNotFoundError):
        facts = file.stat()
        return f"{version} {facts.st_size} {facts.st_mtime_ns} {facts.st_ino}"
    return "missing"


def _stamp_path(file: Path) -> Path:
    return user_cache() / "raymt-buckets" / "stamps" / value_hash(str(file))[:32]


@contextmanager
def _stamp(file: Path) -> Iterator[Path]:
    """Lock and yield a file's stamp, so that a node's workers transfer the file only once."""
    (path := _stamp_path(file)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield path


def _no_bucket(uri: str) -> StoreError:
    bucket = "/".join(uri.split("/")[:3])
    setting = "AWS_ENDPOINT_URL" if uri.startswith("s3:") else "its name"
    return StoreError(f"There is no bucket {bucket}. Create it, or check {setting}.")
