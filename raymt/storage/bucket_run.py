"""Keep a run folder in a bucket in step with the driver's mirror of it.

The driver works in the mirror. It pulls the run's own files when it starts, and pushes them as they
change. Checkpoints and synthetic data are the workers' to send, and never pass through the driver.
Every function here does nothing for a run in an ordinary folder, except to lock it.
"""

import logging
import shutil
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.lease import RENEWAL, Lease, take_lease
from raymt.buckets.store import StoreError
from raymt.buckets.uris import uri_of
from raymt.errors import RaymtError
from raymt.files import files_in, write_bytes
from raymt.storage.events import Follower
from raymt.storage.run_folder import MANIFEST, RunFolder, free_lock, locked

log = logging.getLogger(__name__)

_LOGS_EVERY = 60.0  # seconds
_LAST_LOGS_TIMEOUT = 30.0  # seconds that the end of a command waits for the logs
# An object cannot be appended to. So while a run trains, new events go to objects in `_SEGMENTS`,
# each named by its byte offset in `events.jsonl`. Only the last segment is ever rewritten.
_SEGMENTS = Path(".events")
_SEGMENT_BYTES = 2**16


def refresh(run: Path) -> None:
    """Pull a run's files, unless a driver on this node is working in its mirror."""
    if uri_of(run):
        run.mkdir(parents=True, exist_ok=True)
        with free_lock(run) as is_free:
            if is_free:
                _pull(run)


@contextmanager
def holding(run: Path, patience: float) -> Iterator[Lease | None]:
    """Be a run's only writer for a block. For a bucket, yield the lease, and pull the run first."""
    with locked(run, patience):
        if not uri_of(run):
            yield None
            return
        # The lock is ours, so this machine's last holder is gone. A home folder may be shared.
        note, here = RunFolder(run).lease_holder, socket.gethostname()
        dead, _, host = (note.read_text() if note.exists() else "").partition(" ")
        lease = take_lease(run, dead if host == here else "")
        note.write_text(f"{lease.holder} {here}")
        with keeping(lease), lease.fence_writes():
            _pull(run)
            _finish_replacing(RunFolder(run))
            if transfers.listing(run / _SEGMENTS):  # the last holder was killed
                _LogSender(RunFolder(run)).send_whole()
            with sending_logs(lease):
                yield lease


@contextmanager
def keeping(lease: Lease) -> Iterator[None]:
    """Renew a lease during a block, and release it afterwards."""
    ended = threading.Event()

    def renew() -> None:
        with suppress(RaymtError):
            if not ended.is_set():
                lease.renew()

    follower = Follower(renew, RENEWAL)
    try:
        yield
    finally:
        ended.set()
        follower.finish(RENEWAL)
        lease.release()


@contextmanager
def sending_logs(lease: Lease) -> Iterator[None]:
    """Send a run's events and other logs now and then during a block, and at its end."""
    sender, ended = _LogSender(RunFolder(lease.folder)), threading.Event()
    abandoned = threading.Event()  # a call that returns after the block must not go on

    def send() -> None:
        # A checkpoint's upload reports a lasting failure.
        with suppress(RaymtError, OSError), lease.fence_writes():
            if not ended.is_set():
                sender.send_changes()
            elif not abandoned.is_set():
                sender.send_whole()

    follower = Follower(send, _LOGS_EVERY)
    try:
        yield
    finally:
        ended.set()
        if not follower.finish(_LAST_LOGS_TIMEOUT):
            log.warning("The last events of the run may not have reached %s.", lease.folder)
        abandoned.set()


def push(lease: Lease | None) -> None:
    """Send those of a run's own files that have changed, and `run.json` last."""
    if lease is None:
        return
    lease.check()
    paths = RunFolder(lease.folder)
    if not transfers.version_of(paths.record):  # without it, the rest would look like a user's
        transfers.send(paths.record)
    for folder in (paths.vocabularies, paths.held_out_sets):
        transfers.send_folder(folder)
    _send_model(paths)
    _LogSender(paths).send_changes()
    for file in filter(Path.exists, (paths.config, paths.outline, paths.record)):
        transfers.send(file)


def pull_model(lease: Lease | None) -> None:
    """Pull the run's model again before it is replaced, since a user may have edited its files."""
    if lease:
        lease.check()
        _pull(lease.folder, lambda file: RunFolder(Path()).model in file.parents)


def own_files(run: Path, objects: dict[Path, str]) -> dict[Path, Path]:
    """Choose a run's own files from its listing, and return the object that each comes from.

    The model comes from `.incoming/` while that is whole, since `model/` may then be half replaced.
    """
    paths = RunFolder(Path())
    incoming = [file for file in objects if paths.incoming_model in file.parents]
    is_incoming = _is_complete(file.relative_to(paths.incoming_model) for file in incoming)
    model = paths.incoming_model if is_incoming else paths.model
    files = {paths.model / x.relative_to(model): x for x in objects if x.is_relative_to(model)}
    if paths.model / MANIFEST not in files:
        files = {}
    files |= {file: file for file in objects if _is_own(file) and paths.model not in file.parents}
    return {file: run / source for file, source in files.items()}


def _is_complete(incoming_files: Iterable[Path]) -> bool:
    """Return whether the files of `.incoming/` are a model.

    The manifest is written last. With no other file, it is a former lease holder's late request.
    """
    return {Path(MANIFEST)} < set(incoming_files)


def _is_own(file: Path) -> bool:
    """Return whether a relative path is one that the driver writes, and pulls."""
    paths = RunFolder(Path())
    folders = {paths.vocabularies, paths.held_out_sets, paths.model}
    records = paths.record, paths.config, paths.outline
    return file in (*records, *_logs(paths)) or not folders.isdisjoint(file.parents)


def _logs(paths: RunFolder) -> tuple[Path, ...]:
    # tracking.json counts events, so it is read first, and never runs ahead of them.
    return paths.tracking, paths.events, paths.failure_log


def _pull(run: Path, wanted: Callable[[Path], bool] = _is_own) -> None:
    """Make the mirror's own files those of the bucket, which may have been changed or emptied."""
    objects, logs = transfers.listing(run), _logs(RunFolder(Path()))
    events_file = RunFolder(run).events
    events = _read_events(run, objects) if any(map(wanted, logs)) else b""
    # The mirror's events go on from the bucket's after a kill on this node.
    is_newer = events and events_file.exists() and events_file.read_bytes().startswith(events)
    kept = logs if is_newer else ()
    files = {file: x for file, x in own_files(run, objects).items() if wanted(file)}
    for stale in set(filter(wanted, files_in(run))) - {*files, *kept}:
        (run / stale).unlink()
    if RunFolder(Path()).model / MANIFEST not in files:
        shutil.rmtree(RunFolder(run).model, ignore_errors=True)

    def pull(file: Path) -> None:
        source = files[file]
        transfers.fetch(source, objects[source.relative_to(run)])
        if source != run / file:
            (run / file).parent.mkdir(parents=True, exist_ok=True)
            source.replace(run / file)

    if events and not is_newer:
        write_bytes(events_file, events)
    try:
        transfers.side_by_side(pull, files.keys() - {*kept, events_file.relative_to(run)})
    except FileNotFoundError:
        raise StoreError(f"{run} changed while it was read. Repeat the command.") from None


def _read_events(run: Path, objects: Iterable[Path]) -> bytes:
    """Return the bucket's `events.jsonl`, followed by the segments that continue it."""
    events = bytearray(transfers.read(RunFolder(run).events) or b"")
    offsets = [int(x.name) for x in objects if x.parent == _SEGMENTS and x.name.isdecimal()]
    segments: dict[int, bytes] = {}

    def read_segment(offset: int) -> None:
        segments[offset] = transfers.read(run / _SEGMENTS / str(offset)) or b""

    transfers.side_by_side(read_segment, offsets)
    for offset, segment in sorted(segments.items()):
        if offset <= len(events) and segment.startswith(events[offset:]):
            events[offset:] = segment
    return bytes(events)


class _LogSender:
    """Sends a run's logs, with traffic that is linear in their size."""

    def __init__(self, paths: RunFolder) -> None:
        self._paths = paths
        self._sent: dict[Path, bytes] = {}
        self._segment_offset = 0

    def send_changes(self) -> None:
        """Send the logs that have changed. After the first call, new events go to a segment."""
        # All are read before any is sent, since they grow meanwhile.
        contents = {x: x.read_bytes() if x.exists() else b"" for x in _logs(self._paths)}
        for file, content in reversed(contents.items()):
            if content != (sent := self._sent.get(file)):
                if file == self._paths.events and sent and content.startswith(sent):
                    self._send_segment(content)
                elif content:
                    transfers.write(file, content)
                    if file == self._paths.events:
                        self._segment_offset = len(content)
                else:
                    transfers.remove([file])
                self._sent[file] = content

    def send_whole(self) -> None:
        """Send the logs with all events in `events.jsonl`, and delete the segments."""
        self._sent.pop(self._paths.events, None)
        self.send_changes()
        transfers.remove_folder(self._paths.path / _SEGMENTS)

    def _send_segment(self, events: bytes) -> None:
        segment = events[self._segment_offset :]
        transfers.write(self._paths.path / _SEGMENTS / str(self._segment_offset), segment)
        if len(segment) >= _SEGMENT_BYTES:
            self._segment_offset = len(events)


def _send_model(paths: RunFolder) -> None:
    """Send the model, so that the bucket holds a whole one at every moment, if it ever has.

    Nothing can be renamed there. So a model that replaces another is first sent to `.incoming/`.
    """
    if not (manifest := paths.model / MANIFEST).exists():
        return
    if transfers.read(manifest) not in (None, manifest.read_bytes()):
        files = [file for file in files_in(paths.model) if file != Path(MANIFEST)]
        for group in (files, [Path(MANIFEST)]):
            transfers.side_by_side(
                lambda x: transfers.upload(paths.model / x, paths.incoming_model / x), group
            )
    _put_in_place(paths)


def _finish_replacing(paths: RunFolder) -> None:
    """Complete an interrupted replacement of the model, or delete an incomplete upload of one.

    A complete new model has already been pulled.
    """
    if _is_complete(transfers.listing(paths.incoming_model)):
        _put_in_place(paths)
    else:
        transfers.remove_folder(paths.incoming_model, record=MANIFEST)


def _put_in_place(paths: RunFolder) -> None:
    """Send the model to `model/`, and only then remove the copy that stood in for it."""
    transfers.send_folder(paths.model, MANIFEST)
    transfers.remove_folder(paths.incoming_model, record=MANIFEST)
