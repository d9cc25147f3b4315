"""Cut a text into shards, and work on each: in this process, or on the workers of a `Pool`.

Only the calling process opens files. A shard is a string of raw lines and its result is a few
arrays, so workers need share no disk with it. Results come back in order, and every piece of work
treats each line on its own, so neither the workers nor the cuts change a byte of the whole.
"""

import logging
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from raymt.data.held_out import sentence_key
from raymt.data.sides import LineReader
from raymt.data.source import COMPRESSED, Source
from raymt.data.token_store import joined, token_type
from raymt.data.vocabulary import Vocabulary
from raymt.files import writing_to
from raymt.messages import with_progress

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]
Work = Callable[[list[str]], Arrays]  # must be picklable

SHARD = 1 << 20  # characters, about

_GROUP = 200  # lines that are added to a shard at a time
_SAVED_FROM = 8  # shards; a smaller text is quickly done again
_PACKING = 3  # about how many times smaller compression makes text


@dataclass(frozen=True)
class Job:
    """What to do with each shard of one text."""

    reader: LineReader
    work: Work

    def __call__(self, shard: str) -> Arrays:
        """Return the work's arrays, and as `held_out` the places of the lines that were hidden."""
        hidden: list[int] = []
        lines = list(self.reader(shard.split("\n"), hidden.append))
        return self.work(lines) | {"held_out": np.array(hidden, np.int64)}

    def map(self, shards: Iterator[str]) -> Iterator[Arrays]:
        """Yield each shard's result, working in this process."""
        return map(self, shards)


def run_job(job: Job, shard: str) -> Arrays:
    """Work on one shard. A worker's task is here, so that the worker need not import torch."""
    return job(shard)


class Pool(Protocol):
    """Workers in other processes."""

    def takes(self, size: int) -> bool:
        """Return whether a text of about this many bytes is worth sending to the workers."""

    def map(self, job: Job, shards: Iterator[str]) -> Iterator[Arrays]:
        """Yield each shard's result in order, reading only a bounded number of shards ahead."""


def text_size(source: Source) -> int:
    """Return about how many bytes of text a file holds, without reading it."""
    is_packed = source.member is not None or source.path.suffix.lower() in COMPRESSED
    return source.path.stat().st_size * (_PACKING if is_packed else 1)


def cut(lines: Iterator[str], progress: str, most: int | None = None) -> Iterator[str]:
    """Join raw lines, or the first `most` of them, into shards. `progress` is logged on the way."""
    lines = lines if most is None else islice(lines, most)
    parts: list[str] = []
    size = 0
    for group in with_progress(batched(lines, _GROUP), progress, len):
        parts.append("\n".join(group))
        size += len(parts[-1]) + 1
        if size >= SHARD:
            yield "\n".join(parts)
            parts, size = [], 0
    if parts:
        yield "\n".join(parts)


def is_worth_saving(source: Source) -> bool:
    return text_size(source) >= _SAVED_FROM * SHARD


def resuming(
    compute: Callable[[Iterator[str]], Iterator[Arrays]], shards: Iterator[str], folder: Path
) -> Iterator[Arrays]:
    """Yield each shard's result: those that a killed command left in `folder`, and then new ones.

    Each new one is saved there. It is not flushed, since its checksum shows if it was cut short.
    """

    def path(number: int) -> Path:
        return folder / f"{SHARD}-{_GROUP}-{number}.npz"  # other sizes would cut other shards

    done = 0
    for shard in shards:
        if (saved := _load(path(done))) is None:
            shards = chain([shard], shards)
            break
        yield saved
        done += 1
    if done:
        log.info("Took %d finished shard(s) from an earlier attempt", done)
    folder.mkdir(parents=True, exist_ok=True)
    for number, result in enumerate(compute(shards), done):
        # Another command may have completed the same entry, and removed the folder.
        with suppress(FileNotFoundError), writing_to(path(number)):
            np.savez(path(number), **cast(Any, result))
        yield result


def _load(path: Path) -> Arrays | None:
    """Return a saved result, or None if it is missing or damaged."""
    damage = OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile
    with suppress(*damage), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            with np.load(path) as saved:
                return dict(saved) if "held_out" in saved else None  # which is written last
    return None


def measure(lines: list[str]) -> Arrays:
    """Return as `size` the lines' characters plus their bytes."""
    text = "".join(lines)
    return {"size": np.array(len(text) + len(text.encode()))}


def gather(lines: list[str]) -> Arrays:
    """Return the lines that are not blank, in a form that is quick to send. `gathered` reads it."""
    return {"text": np.frombuffer("\n".join(filter(None, lines)).encode(), np.uint8)}


def gathered(result: Arrays) -> list[str]:
    return result["text"].tobytes().decode().split("\n") if len(result["text"]) else []


def match_keys(keys: frozenset[str], lines: list[str]) -> Arrays:
    """Return the lines whose `sentence_key` is in `keys`, as `gather` does, and `line_count`."""
    nonblank = list(filter(None, lines))
    matches = [line for line in nonblank if sentence_key(line) in keys]
    return gather(matches) | {"line_count": np.array(len(nonblank))}


def tokenise(content: bytes, threads: int | None, lines: list[str]) -> Arrays:
    """Return the lines' `tokens` and `lengths`, in the vocabulary whose file has this content."""
    vocabulary = _vocabulary(content)
    tokens, lengths = joined(vocabulary.encode(lines, threads), token_type(len(vocabulary)))
    return {"tokens": tokens, "lengths": lengths}


_vocabulary = lru_cache(1)(Vocabulary)
