"""Read and write the JSON files that describe stored folders, with a format number and a hash."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from raymt.errors import RaymtError
from raymt.files import file_hash, files_in, read_json, value_hash, write_json

Record = dict[str, Any]

HASHES = "sha256.json"  # lists the hashes of the files in a folder that has no other record

# What reading a damaged record, or using its fields, can raise.
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def write_record(path: Path, version: int, fields: Record) -> None:
    """Write a record atomically, adding its format number and the hash of its content."""
    record = {"format": version, **fields}
    write_json(path, record | {"sha256": content_hash(record)})


def read_record(path: Path, newest: int) -> Record:
    """Read a record and verify its hash. A damaged one raises one of `DAMAGE`.

    The format number is checked first, since a later format may have changed anything else.
    """
    record: Record = read_json(path)
    if record["format"] > newest:
        raise RaymtError(
            f"{path} has format {record['format']}, and this raymt reads up to {newest}. "
            "Upgrade raymt."
        )
    if record["sha256"] != content_hash(record):
        raise ValueError("its content is not what its hash says")
    return record


def content_hash(record: Record) -> str:
    """Return the hash of a record, leaving out the `decode` settings, which a user may edit."""
    return value_hash({k: value for k, value in record.items() if k not in ("decode", "sha256")})


def write_hashes(folder: Path) -> None:
    """List the hashes of a folder's files inside it."""
    hashes = {file.as_posix(): file_hash(folder / file) for file in files_in(folder)}
    write_json(folder / HASHES, hashes)


def matches_hashes(folder: Path) -> bool:
    """Return whether a folder's files still have the hashes that `write_hashes` listed."""
    with suppress(*DAMAGE):
        hashes = read_json(folder / HASHES).items()
        return all(file_hash(folder / name) == expected for name, expected in hashes)
    return False
