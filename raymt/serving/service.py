"""The running service, which admits a request, runs it in a thread, and drops it if it is left."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from starlette.types import Receive

from raymt.model.device import choose_device
from raymt.serving.batcher import BATCH_TOKENS, BatchedEngine, Batcher, Ticket
from raymt.serving.failures import Abandoned, Refusal, busy
from raymt.serving.kept_files import FilesInFolder, FilesInMemory, FileStore
from raymt.serving.metrics import Metrics
from raymt.serving.settings import ServerSettings
from raymt.serving.translation import RequestTranslator
from raymt.serving.versions import Versions

CLIENT_LEFT = 499  # nginx's status for it, which only the metrics and the access log show

# The share of the places that requests of at least so many characters may take. Large ones leave
# room for small ones, and only a few huge documents are in memory at once.
_SHARES = {0: 1, 2000: 1 / 4, 100_000: 1 / 32}


class Service:
    """The state of one application. Apart from `start` and `stop`, the event loop calls it."""

    versions: Versions

    def __init__(self, settings: ServerSettings, file_store: FileStore | None = None) -> None:
        self.settings = settings
        self.file_store: FileStore = file_store or FilesInMemory()
        self.metrics = Metrics()
        self.is_ready = False
        self._open: dict[Ticket, int] = {}  # the size of each open request
        self._watches: set[asyncio.Future[None]] = set()  # each ends when its client leaves
        self.metrics.open_requests.set_function(lambda: len(self._open))

    def start(self) -> None:
        """Check and open the model, and start the threads."""
        budget = BATCH_TOKENS[choose_device(self.settings.device).type]
        if self.settings.download_folder:
            self.file_store = FilesInFolder(Path(self.settings.download_folder).expanduser())
        self.versions = Versions(self.settings, self.metrics)
        self._batcher = Batcher(budget, self.metrics)
        self._threads = ThreadPoolExecutor(self.settings.max_requests, "request")
        self.is_ready = True

    def stop(self) -> None:
        self.is_ready = False
        self._batcher.close()
        self._threads.shutdown(wait=False)  # one that is parsing a document cannot be stopped
        self.versions.close()

    @property
    def is_healthy(self) -> bool:
        """Whether the thread that runs the model is alive, if it should be."""
        return not self.is_ready or self._batcher.is_alive

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self.settings.max_requests

    @property
    def is_idle(self) -> bool:
        """Whether the thread of every request has ended."""
        return not self._open

    def abandon_all(self) -> None:
        """Answer every open request with an error, because the server is stopping."""
        for watch in self._watches:
            watch.cancel()

    async def run[T](
        self, work: Callable[[RequestTranslator], T], size: int, receive: Receive, domain: str = ""
    ) -> T:
        """Run a request's work, of `size` characters, until it is done or its client has left."""
        ticket = self._admit(size)
        future = asyncio.wrap_future(self._threads.submit(self._in_thread, work, ticket, domain))
        future.add_done_callback(lambda done: self._release(ticket, done))
        self._watches.add(left := asyncio.ensure_future(_disconnect(receive)))
        either: list[asyncio.Future[Any]] = [future, left]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if future.done():
                return future.result()
            raise Abandoned if left.cancelled() else Refusal(CLIENT_LEFT, "The client has left.")
        except Abandoned:
            raise Refusal(503, "The server is stopping. Send the request again.") from None
        finally:
            self._watches.remove(left)
            left.cancel()
            if not future.done():
                self._batcher.abandon(ticket)

    def _admit(self, size: int) -> Ticket:
        for least, share in _SHARES.items():
            places = max(1, int(share * self.settings.max_requests))
            if size >= least and sum(own >= least for own in self._open.values()) >= places:
                raise busy()
        ticket = Ticket()
        self._open[ticket] = size
        return ticket

    def _release[T](self, ticket: Ticket, future: "asyncio.Future[T]") -> None:
        del self._open[ticket]
        future.exception()  # or asyncio would log the error of a request that was left

    def _in_thread[T](
        self, work: Callable[[RequestTranslator], T], ticket: Ticket, domain: str
    ) -> T:
        with self.versions.using() as version:
            engine = BatchedEngine(version.engine, self._batcher, ticket).in_domain(domain or None)
            return work(RequestTranslator(version, engine, self.settings.max_characters))


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
