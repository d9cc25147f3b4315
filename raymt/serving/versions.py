"""Open the served model, watch for a new version of it, and swap that in between requests."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raymt.api.opening import local_path
from raymt.config.convert import decoding
from raymt.files import absolute, read_json
from raymt.inference.engines import Engine
from raymt.inference.export import ExportEngine
from raymt.serving.copies import ModelCopies
from raymt.serving.detection import Detector
from raymt.serving.engine import EngineMemory, ServedEngine
from raymt.serving.failures import describe_failure
from raymt.serving.metrics import Metrics
from raymt.serving.pipelines import build_pipelines
from raymt.serving.protocol import Language, describe_languages
from raymt.serving.settings import MEGABYTE, ServerSettings
from raymt.storage.export_folder import is_export
from raymt.storage.model_folder import EXPORT, MANIFEST, StoredModel
from raymt.storage.run_folder import RunFolder, is_checkpoint, is_run
from raymt.tracking.registry import locate

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 2  # for the watcher, which may be in the middle of a long download

_Stamp = list[object]  # changes whenever a model's files do


class Version:
    """One version of the model, ready to serve. A request keeps to the one that it began with.

    It is made from a model's copy or from an export's record. `record` tells versions apart.
    """

    def __init__(
        self, engine: Engine, stored: StoredModel | dict[str, Any], settings: ServerSettings
    ) -> None:
        self.engine, self.directions = engine, frozenset(engine.directions)
        self.copy = stored if isinstance(stored, StoredModel) else None
        self.record: object
        if isinstance(stored, StoredModel):
            self.id, self.record = stored.manifest.id, stored.manifest
            zero_shot = self.directions - stored.supervised
        else:
            self.id, self.record = stored["model"], stored
            is_zero_shot = stored.get("origin", {}).get("kind") == "zero-shot"
            zero_shot = self.directions if is_zero_shot else frozenset()
        self.decode = decoding(
            engine.decode,
            beam=settings.beam,
            length_penalty=settings.length_penalty,
            no_repeat=settings.no_repeat,
        )
        self.languages: list[Language] = describe_languages(
            engine.languages, self.directions, zero_shot
        )
        self.detector = Detector(engine)
        self.pipelines = build_pipelines(settings, engine.directions)
        self.users = 0  # the requests that are using it


class Versions:
    """Holds the current version, and those that open requests still use."""

    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._memory = EngineMemory(settings.module_memory * MEGABYTE, metrics)
        self._copies = ModelCopies()
        self._lock = threading.Lock()
        self._retired: list[Version] = []
        self._damage: str | None = None  # why the files of `_stamp` cannot be served
        try:
            # An old checkpoint's outline takes long to make, so the watcher never makes one.
            path = absolute(local_path(settings.model)).resolve()
            self._stamp = _stamp_of(path)
            self.current = self._open(path, None)
        except BaseException:
            self._copies.close()
            raise
        metrics.model.info({"id": self.current.id})
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watcher", daemon=True)
        self._watcher.start()

    @contextmanager
    def using(self) -> Iterator[Version]:
        """Give the current version, and keep its files until the block ends."""
        with self._lock:
            version = self.current
            version.users += 1
        try:
            yield version
        finally:
            with self._lock:
                version.users -= 1

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(_CLOSING_SECONDS)
        self._copies.close()

    def _watch(self) -> None:
        reported = None
        while self._settings.watch and not self._closed.wait(self._settings.watch):
            try:
                problem = self._look()
            except Exception as error:
                problem = describe_failure(error)
            if problem and problem != reported and not self._closed.is_set():
                self._refuse(problem)
            reported = problem
            self._release()

    def _look(self) -> str | None:
        """Swap in the model's files if they have changed, or else return what is wrong with them.

        Files that are still being copied look damaged, so damage counts only at the second look.
        """
        path = self._locate()
        if (stamp := _stamp_of(path)) == self._stamp:
            return self._damage
        self._stamp, self._damage = stamp, None
        try:
            self._swap(self._open(path, self.current.copy))
        except (OSError, MemoryError):  # which may pass with no change to the files
            self._stamp = []
            if _stamp_of(path) == stamp:
                raise
        except Exception as error:
            self._damage = describe_failure(error)
        return None

    def _swap(self, new: Version) -> None:
        with self._lock:
            self._retired.append(old := self.current)
            self.current = new
        if new.record != old.record:
            self._metrics.model.info({"id": new.id})
            self._metrics.swaps.inc()
            log.info("Now serving model %s, in place of %s.", new.id, old.id)

    def _refuse(self, problem: str) -> None:
        self._metrics.refused.inc()
        log.warning(
            "Cannot take up a new version, so model %s goes on serving. %s",
            self.current.id,
            problem,
        )

    def _release(self) -> None:
        """Free the files and the modules that only unused versions had."""
        if not (unused := [version for version in self._retired if not version.users]):
            return
        self._retired = [version for version in self._retired if version not in unused]
        copies = [version.copy for version in (self.current, *self._retired) if version.copy]
        self._memory.modules.keep_only({h for c in copies for h in c.manifest.modules.values()})
        for version in unused:
            if version.copy:
                self._copies.discard(version.copy)

    def _locate(self) -> Path:
        return absolute(locate(self._settings.model)).resolve()

    def _open(self, path: Path, previous: StoredModel | None) -> Version:
        """Check all of a version's files, and make it ready to serve."""
        settings = self._settings
        if is_export(path):
            return Version(ExportEngine(path, settings.device), read_json(path / EXPORT), settings)
        copy = self._copies.take(StoredModel(path), previous)
        try:
            served = ServedEngine(copy.folder, settings.device, self._memory)
            return Version(served, copy, settings)
        except BaseException:
            self._copies.discard(copy)
            raise


def _stamp_of(path: Path) -> _Stamp:
    """Return the place, size and times of each of a model's files, or else its checkpoint."""
    if is_checkpoint(path):  # which never changes, though opening it alters its files' times
        return [path, path.exists()]
    folder = RunFolder(path).model if is_run(path) else path
    if is_run(path) and not (folder / MANIFEST).exists():
        return [path, *RunFolder(path).saved_steps()[-1:]]
    stamp: _Stamp = [folder]
    for pattern in ("*.json", "*.bin", "*.model", "vocabularies/*", "modules/**/*.safetensors"):
        for file in sorted(folder.glob(pattern)):
            with suppress(FileNotFoundError):
                facts = file.stat()
                stamp.append((file, facts.st_ino, facts.st_size, facts.st_ctime_ns))
    return stamp
