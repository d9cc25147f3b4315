"""An output file that a stopped translation can resume: `OUTPUT.partial/`, until it is complete.

The folder has the text so far, and a record of how much of it is sure to be on disk. The record has
hashes of that text, of the input's lines that it translates, and of the model and each option.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from raymt.errors import RaymtError
from raymt.files import sync, writing_to
from raymt.records import DAMAGE, read_record, write_record

log = logging.getLogger(__name__)

FORMAT = 1
TEXT, RECORD = "translation.txt", "progress.json"

_SAVE_SECONDS = 1.0  # at least, between records, so that many workers do not wait for the disk
_BLOCK = 1 << 20  # bytes


@dataclass(frozen=True)
class Progress:
    """How far a translation has got. `size` is the bytes of its output."""

    lines: int = 0
    size: int = 0
    repaired: int = 0
    input_sha256: str = ""
    output_sha256: str = ""


class PartialOutput:
    """The translation so far. Call `skip_done` once, and then `append` for each group."""

    def __init__(
        self, folder: Path, file: BinaryIO, settings: Mapping[str, str], model: str
    ) -> None:
        self._folder, self._file = folder, file
        self._job = {"model": model, "settings": dict(settings)}
        self._input, self._output = hashlib.sha256(), hashlib.sha256()
        self._save_at = 0.0
        self.progress = Progress()
        if os.fstat(file.fileno()).st_size:
            self._restore(settings)

    def skip_done(self, groups: Iterator[list[str]], name: str) -> Iterator[list[str]]:
        """Read past the lines that are done, check that they are the same, and return the rest."""
        left, rest = self.progress.lines, []
        if left:
            log.info("Resuming after line %s", f"{left:,}")
        while left and (lines := next(groups, None)):
            self._input.update(_encoded(lines[:left]))
            rest, left = lines[left:], max(0, left - len(lines))
        if self.progress.lines and self._input.hexdigest() != self.progress.input_sha256:
            raise self._refusal(
                f"the first {self.progress.lines:,} lines of {name} are not those that it "
                "translates. Give the same input and --encoding to resume"
            )
        self._file.truncate(self.progress.size)
        self.save()
        return chain([rest], groups) if rest else groups

    def append(self, lines: list[str], outputs: list[str], repaired: int) -> None:
        """Add the output of the next lines."""
        content, before = _encoded(outputs), self.progress
        self._file.write(content)
        self._file.flush()
        self._input.update(_encoded(lines))
        self._output.update(content)
        self.progress = Progress(  # in one step, since a signal may come at any point
            before.lines + len(lines),
            before.size + len(content),
            before.repaired + repaired,
            self._input.hexdigest(),
            self._output.hexdigest(),
        )
        if time.monotonic() >= self._save_at:
            self.save()
            self._save_at = time.monotonic() + _SAVE_SECONDS

    def save(self) -> None:
        """Put the text on disk, and then the record that counts it."""
        os.fsync(self._file.fileno())
        write_record(self._folder / RECORD, FORMAT, self._job | {"progress": asdict(self.progress)})

    def _restore(self, settings: Mapping[str, str]) -> None:
        """Take up the record's progress, if it is of the same command and its text is whole."""
        try:
            record = read_record(self._folder / RECORD, FORMAT)
            progress, model = Progress(**record["progress"]), record["model"]
            changed = [key for key in settings if record["settings"][key] != settings[key]]
        except DAMAGE:
            raise self._refusal(f"its {RECORD} is missing or damaged. Restore that") from None
        if not progress.lines:
            return
        if changed:
            began = f" (it began with {model})" if "MODEL" in changed else ""
            raise self._refusal(
                f"its {progress.lines:,} lines were translated with another "
                f"{' and '.join(changed)}{began}. Give the same to resume"
            )
        self._file.seek(0)
        for start in range(0, progress.size, _BLOCK):
            self._output.update(self._file.read(min(_BLOCK, progress.size - start)))
        if self._output.hexdigest() != progress.output_sha256:
            raise self._refusal(f"its {TEXT} was changed or damaged. Restore that")
        self.progress = progress

    def _refusal(self, problem: str) -> RaymtError:
        return RaymtError(
            f"Cannot resume from {self._folder}: {problem}, or delete that folder to start again."
        )


@contextmanager
def resumable(path: Path, settings: Mapping[str, str], model: str) -> Iterator[PartialOutput]:
    """Yield the partial output of `path`, which replaces that file if the block ends well.

    `settings` must equal those of an earlier command that left lines. `model` is for messages.
    """
    folder = _folder_of(path)
    if os.path.lexists(folder) and not folder.is_dir():
        raise RaymtError(f"The unfinished output goes in {folder}, which is a file. Move it away.")
    folder.mkdir(parents=True, exist_ok=True)
    with writing_to(path), (folder / TEXT).open("a+b") as file:
        _lock(file, path)
        output = PartialOutput(folder, file, settings, model)
        resumed = output.progress
        try:
            yield output
        except BaseException as error:
            if not output.progress.lines:
                (folder / TEXT).unlink(missing_ok=True)
                _remove(folder)
            elif output.progress != resumed or isinstance(error, KeyboardInterrupt):
                with suppress(OSError):  # on a full disk, the earlier record stands
                    if output.progress != resumed:
                        output.save()
                    done = f"{output.progress.lines:,}"
                    log.info("%s keeps %s lines. Repeat the command to resume.", folder, done)
            raise
        output.save()
        if path.exists():
            shutil.copymode(path, folder / TEXT)
        (folder / TEXT).replace(path)
        sync(path.parent)
        _remove(folder)


def require_no_writer(path: Path) -> None:
    """Refuse an output that a resumable translation is writing now."""
    with suppress(OSError), (_folder_of(path) / TEXT).open("r+b") as file:
        _lock(file, path)


def _folder_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _lock(file: BinaryIO, path: Path) -> None:
    """Lock the text for as long as it is open. The kernel frees the lock of a killed process."""
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have just renamed it, and then this file is the finished output.
        if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            return
    raise RaymtError(
        f"Another `raymt translate` is writing {path}. Wait for it to end, or give another output."
    )


def _remove(folder: Path) -> None:
    """Delete the record, and the folder unless someone has put other files in it."""
    for file in (folder / RECORD, *folder.glob(f".{RECORD}.*.partial")):
        file.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _encoded(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
