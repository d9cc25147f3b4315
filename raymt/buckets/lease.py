"""The lease on a folder in a bucket, which keeps out a second writer.

Each holder creates the next numbered object in `.lease/`, with a write that fails if the object
exists. The highest number holds the lease. A contender writes a challenge beside that object, and
the holder, which polls for one, answers by rewriting its object. So an uncontested lease adds no
versions to a versioned bucket. A holder that does not answer within `_TERM` seconds has died. No
clocks are compared, so they need not agree.
"""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from raymt.buckets import fencing, transfers
from raymt.errors import RaymtError

log = logging.getLogger(__name__)

RENEWAL = 5.0  # seconds between a holder's polls for a challenge
_TERM = 30.0
_REQUEST_TIMEOUT = 7.0  # so that a renewal that hangs leaves time for another within `_TERM`
_FREE = b"free"
_FOLDER = ".lease"


@dataclass(frozen=True)
class Lease:
    """One holder's lease. Any process that is given it can renew it or check it."""

    folder: Path
    number: int
    holder: str

    def renew(self) -> None:
        """Answer a contender's challenge, if any. This tries once, since it is repeated anyway."""
        if challenge := transfers.read(_get_challenge(self.folder, self.number), _REQUEST_TIMEOUT):
            self._write(challenge)

    def check(self) -> None:
        """Raise an error if another holder has taken over, as it may if renewals stop arriving."""
        if _newest(self.folder) != self.number or not self._read_own_content():
            raise RaymtError(
                f"Another run has taken over {self.folder}, or the folder was deleted, so this "
                "one stops and writes no more there. If no other is running, repeat the command."
            )

    @contextmanager
    def fence_writes(self) -> Iterator[None]:
        """Make each write and deletion of the block in the leased directory depend on the lease."""
        with fencing.fence_writes(self.folder, self.check):
            yield

    def release(self) -> None:
        """Let the next holder in at once. If that fails, the lease runs out by itself."""
        with suppress(RaymtError):
            self._write(_FREE)

    def _write(self, state: bytes) -> None:
        content = b"%s %s" % (self.holder.encode(), state)
        # With no content of its own, the directory was deleted, and must not be created again.
        if self._read_own_content(_REQUEST_TIMEOUT) not in (None, content):
            transfers.write(_object(self.folder, self.number), content, timeout=_REQUEST_TIMEOUT)

    def _read_own_content(self, timeout: float | None = None) -> bytes | None:
        content = transfers.read(_object(self.folder, self.number), timeout) or b""
        return content if content.startswith(self.holder.encode()) else None


def take_lease(folder: Path, dead: str = "") -> Lease:
    """Take a mirrored folder's lease, or raise an error if a living holder has it.

    `dead` names a holder that is known to have gone, whose term need not be waited out.
    """
    last = _newest(folder)
    content = transfers.read(_object(folder, last)) if last else None
    if content and not content.endswith(_FREE) and content.split()[0] != dead.encode():
        log.info("Waiting up to %g s to see whether the last run in %s has ended", _TERM, folder)
        transfers.write(_get_challenge(folder, last), uuid.uuid4().hex.encode())
        deadline, seen = time.monotonic() + _TERM, content
        while content == seen and time.monotonic() < deadline:
            time.sleep(RENEWAL / 10)
            content = transfers.read(_object(folder, last))
        if content != seen and not (content and content.endswith(_FREE)):
            raise _taken(folder)
    lease = Lease(folder, last + 1, uuid.uuid4().hex)
    own = _object(folder, lease.number)
    with suppress(FileExistsError):  # which a retry of this very write gets too
        transfers.write(own, lease.holder.encode(), new=True)
    if transfers.read(own) != lease.holder.encode() or _newest(folder) != lease.number:
        raise _taken(folder)
    transfers.remove(
        folder / _FOLDER / name
        for name in transfers.listing(folder / _FOLDER)
        if name.stem.isdecimal() and int(name.stem) < lease.number
    )
    return lease


def _object(folder: Path, number: int) -> Path:
    return folder / _FOLDER / str(number)


def _get_challenge(directory: Path, number: int) -> Path:
    return _object(directory, number).with_suffix(".challenge")


def _newest(folder: Path) -> int:
    names = map(str, transfers.listing(folder / _FOLDER))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def _taken(folder: Path) -> RaymtError:
    return RaymtError(
        f"Another run is writing to {folder}. Wait for it, or choose another `output`."
    )
