"""Fence the writes to a leased directory, so that a former holder cannot undo its successor's.

Each attempt at a write or a deletion reads the object's tag (S3's ETag, or GCS's generation), then
checks the lease, and then sends a request that is conditional on that tag. The tag therefore
predates any takeover. However late the request arrives, and however often the client repeats it,
the store rejects it if the successor has changed the object.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from raymt.buckets.store import call, is_precondition_failure
from raymt.buckets.uris import name_of

Guard = Callable[[], None]  # raises an error if the caller may no longer write

# The clients cannot make a multipart upload conditional on a tag, so a larger file's object is
# deleted and then created. Only weights and token stores are that large, and a record covers them.
_MAX_REPLACED_BYTES = 100 * 2**20

_fence: ContextVar[tuple[Path, Guard] | None] = ContextVar("fence", default=None)


@contextmanager
def fence_writes(directory: Path, guard: Guard) -> Iterator[None]:
    """Fence the block's transfers to `directory`, including background ones that outlast it."""
    token = _fence.set((directory, guard))
    try:
        yield
    finally:
        _fence.reset(token)


def get_guard(file: Path) -> Guard | None:
    """Return the guard of the fenced directory that contains `file`, if there is one."""
    fence = _fence.get()
    return fence[1] if fence and file.is_relative_to(fence[0]) else None


def put_object(target: Path, source: Path | bytes, guard: Guard) -> None:
    """Store `source` as the object of the mirrored `target`, unless `guard` raises an error."""
    _call_conditionally(target, partial(_put, source), guard)


def delete_object(target: Path, guard: Guard) -> None:
    """Delete the object of the mirrored `target`, unless `guard` raises an error."""
    _call_conditionally(target, _delete, guard)


def _call_conditionally(
    target: Path, send_request: Callable[[Any, str, str | None], None], guard: Guard
) -> None:
    def attempt_request(system: Any, path: str) -> None:
        tag = _read_tag(system, path)
        guard()
        try:
            send_request(system, path, tag)
        except Exception as error:
            if not isinstance(error, FileNotFoundError) and not is_precondition_failure(error):
                raise
            guard()
            # The lease is intact, so the cause is a lost reply or a former holder's late request.
            raise OSError("the object changed during a conditional request") from None

    call(name_of(target), attempt_request)


def _read_tag(system: Any, path: str) -> str | None:
    """Return the ETag or generation of an object, or None if it does not exist."""
    with suppress(FileNotFoundError):
        metadata = system.info(path)
        if metadata["type"] == "file":
            return str(metadata["ETag" if "s3" in system.protocol else "generation"])
    return None


def _put(source: Path | bytes, system: Any, path: str, tag: str | None) -> None:
    if isinstance(source, Path) and (tag is None or source.stat().st_size > _MAX_REPLACED_BYTES):
        _delete(system, path, tag)
        system.put_file(str(source), path, mode="create")
        return
    content = source.read_bytes() if isinstance(source, Path) else source
    bucket, _, key = path.partition("/")
    if tag is None:
        system.pipe_file(path, content, mode="create")
    elif "s3" in system.protocol:
        system.call_s3("put_object", Bucket=bucket, Key=key, Body=content, IfMatch=tag)
    else:
        url = f"{system.base.removesuffix('storage/v1/')}upload/storage/v1/b/{bucket}/o"
        system.call("POST", url, uploadType="media", name=key, data=content, ifGenerationMatch=tag)


def _delete(system: Any, path: str, tag: str | None) -> None:
    if tag is None:
        return
    bucket, _, key = path.partition("/")
    if "s3" in system.protocol:
        system.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=tag)
    else:
        system.call("DELETE", "b/{}/o/{}", bucket, key, ifGenerationMatch=tag)
