"""Turn a bucket's URI into its path in this node's mirror, and back."""

import os
import re
from pathlib import Path

from raymt.environment import user_cache
from raymt.errors import MIRRORED, RaymtError

_URI = re.compile(r"(s3|gs)://?(.*)", re.DOTALL)  # pathlib turns :// into :/
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)


def is_uri(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and bool(_URI.fullmatch(os.fspath(name)))


def checked_uri(name: str | os.PathLike[str]) -> str:
    """Return a URI in its usual form, with no doubled or final slash and no `..`."""
    found = _URI.fullmatch(os.fspath(name))
    assert found
    bucket, _, key = found[2].partition("/")
    key = os.path.normpath(key.lstrip("/"))
    if not _BUCKET.fullmatch(bucket) or not bucket.strip(".") or "?" in key:
        raise RaymtError(
            f"Write a bucket's URI as {found[1]}://BUCKET/FOLDER, with no key, port or query. "
            "Credentials and the endpoint come from the environment, as in AWS_ENDPOINT_URL."
        )
    if key.split("/")[0] == "..":
        raise RaymtError(f"{found[1]}://{bucket}/{key} leads out of its bucket. Take out the `..`.")
    return f"{found[1]}://{bucket}/{key}".removesuffix("/.")


def mirror(name: str | os.PathLike[str]) -> Path:
    """Return the path in the mirror that a URI stands for. Any other path stays as it is."""
    if not is_uri(name):
        return Path(name)
    return user_cache() / "raymt-buckets" / checked_uri(name).replace("://", "/", 1)


def uri_of(path: str | os.PathLike[str]) -> str | None:
    """Return the URI that a path in a mirror stands for, or None for any other path.

    The path alone decides, so a worker needs no setting to understand the driver's paths.
    """
    found = MIRRORED.search(text := os.fspath(path))
    return f"{found[1]}://{text[found.end() :]}" if found else None


def name_of(path: Path) -> str:
    """Return a path as its user knows it: the URI if it lies in a mirror, and else itself."""
    return uri_of(path) or str(path)
