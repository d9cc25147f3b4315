"""uvicorn's HTTP/1.1 protocol, with a header timeout and a connection limit.

uvicorn has no timeout before a request's headers are complete, and its `limit_concurrency` applies
only after that. Stalled clients could therefore use up the process's file descriptors.
"""

import asyncio
import resource
import time
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 10.0

_SPARE_CONNECTIONS = 1000  # in addition to those of the requests that are being translated


def get_connection_limit(max_requests: int) -> int:
    """Return the connection limit, which leaves half of the file descriptors for other uses."""
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(max_requests + _SPARE_CONNECTIONS, descriptor_limit // 2)


class LimitedProtocol(H11Protocol):
    """One connection. Above `connection_limit`, a new one evicts the least recently active."""

    def __init__(self, *args: Any, connection_limit: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._connection_limit = connection_limit
        self._last_activity = time.monotonic()
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        if len(self.connections) > self._connection_limit:
            connections = cast(set[LimitedProtocol], self.connections)
            evictable = (other for other in connections if not other._is_processing())
            min(evictable, key=lambda other: other._last_activity)._abort()

    def data_received(self, data: bytes) -> None:
        self._last_activity = time.monotonic()
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._start_header_timer()
        else:
            self._cancel_header_timer()

    def on_response_complete(self) -> None:
        self._last_activity = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def _is_processing(self) -> bool:
        """Return whether a complete request is waiting for the server, and not for the client."""
        cycle = self.cycle
        return cycle is not None and not cycle.more_body and not cycle.response_started

    def _start_header_timer(self) -> None:
        """Start the timer unless it is running, so that trickled bytes do not extend it."""
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._abort)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def _abort(self) -> None:
        self.connections.discard(self)  # `connection_lost` runs in a later iteration of the loop
        self.transport.abort()
