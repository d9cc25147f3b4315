"""Upload a checkpoint to a bucket in the background, each worker its own part.

A worker leaves a receipt once its files have arrived. Rank 0 waits for all the receipts, and then
writes the checkpoint's record, which is what makes it count. So the upload needs no collective.
"""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from raymt.buckets import transfers
from raymt.files import files_in
from raymt.storage.run_folder import RunFolder
from raymt.training.collectives import World

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds between looks at the receipts


class Upload:
    """One worker's upload of the files in `folder` to the checkpoint of a step.

    Rank 0 calls `commit` once every worker's files have arrived. All ranks give the same `name`.
    """

    def __init__(
        self,
        run: RunFolder,
        world: World,
        step: int,
        name: str,
        folder: Path,
        commit: Callable[[], None],
    ) -> None:
        self.step, self._paths, self._world, self._folder = step, run, world, folder
        self._receipts = self._paths.receipts / name
        self._write_record = commit
        self.start()

    def start(self) -> None:
        """Start the upload, or start it again after it has failed and been abandoned."""
        self._abandoned = threading.Event()
        self._sent = transfers.in_background(self._send)
        self._committed = transfers.in_background(partial(self._commit, self._abandoned))

    def sent(self) -> None:
        """Wait for this worker's files to arrive, or raise the error that stopped them."""
        self._sent.result()

    def committed(self) -> None:
        """Wait until the checkpoint counts. Call it only once every worker has `sent`."""
        self._committed.result()

    def abandon(self) -> None:
        """Stop waiting for receipts, since some worker's will never come."""
        self._abandoned.set()

    def _send(self) -> None:
        target = self._paths.checkpoint(self.step)
        transfers.side_by_side(
            lambda file: transfers.upload(self._folder / file, target / file),
            files_in(self._folder),
        )
        if self._world.rank > 0:
            transfers.write(self._receipts / str(self._world.rank), b"sent")

    def _commit(self, abandoned: threading.Event) -> None:
        if self._world.rank > 0:
            return
        self.sent()
        pause, others = _FIRST_PAUSE, self._world.size - 1
        while others and len(transfers.listing(self._receipts)) < others:
            if abandoned.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._write_record()
        transfers.remove_folder(self._paths.receipts)
