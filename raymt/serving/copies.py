"""Private copies of the served versions of a model, in the temporary folder.

Modules load on demand, so a version's files are needed for as long as it serves. The originals may
be overwritten or deleted at any time, and most likely just when a new version arrives.
"""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from raymt.errors import RaymtError, is_disk_full
from raymt.storage.model_folder import StoredModel, module_path, vocabulary_path

_PREFIX = "raymt-serve-"
_NEW_SECONDS = 60  # a younger folder may not have its lock yet


class ModelCopies:
    """A folder of copies. Its lock keeps off other servers, and systemd's cleaning of /tmp."""

    def __init__(self) -> None:
        _remove_leftovers()
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = os.open(self._folder, os.O_RDONLY)
        with suppress(OSError):  # some file systems have no locks, and nothing is removed there
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def take(self, model: StoredModel, previous: StoredModel | None) -> StoredModel:
        """Check every file of a model, and return its copy.

        Modules that `previous`, an earlier copy, also has are linked and not copied again.
        """
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            return _copy(model, previous, folder)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if is_disk_full(error):
                raise RaymtError(
                    f"There is no room in {self._folder.parent} for the server's copy of the "
                    "model. Free some space there, or set TMPDIR to another folder."
                ) from None
            raise

    def discard(self, copy: StoredModel) -> None:
        shutil.rmtree(copy.folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)


def _copy(model: StoredModel, previous: StoredModel | None, folder: Path) -> StoredModel:
    model.manifest.write(folder)
    copy = StoredModel(folder)
    for name in model.manifest.vocabularies:
        shutil.copyfile(model.vocabulary_file(name), _prepared(vocabulary_path(folder, name)))
        copy.vocabulary(name)
    for name, expected in model.manifest.modules.items():
        original, path = model.module_file(name), _prepared(module_path(folder, name))
        if previous and previous.manifest.modules.get(name) == expected:
            with suppress(OSError):  # a file system without hard links
                os.link(module_path(previous.folder, name), path)
        if not path.exists():
            shutil.copyfile(original, path)
            copy.tensors(name)  # checks the copy's hash, and the shapes of its tensors
    return copy


def _prepared(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _remove_leftovers() -> None:
    """Remove this user's folders whose server was killed, which are those that have no lock."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            facts = folder.lstat()
            if facts.st_uid != os.getuid() or facts.st_mtime > time.time() - _NEW_SECONDS:
                continue
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)
