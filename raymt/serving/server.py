"""The process of `raymt serve`: bind the socket, run uvicorn, and drain on a signal."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import uvicorn
from fastapi import FastAPI

from raymt.errors import RaymtError
from raymt.serving.app import create_app
from raymt.serving.connections import LimitedProtocol, get_connection_limit
from raymt.serving.service import Service
from raymt.serving.settings import KEY_VARIABLE, ServerSettings

log = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 18  # of a request's line and headers; some clients put the text in the query
# asyncio accepts up to `backlog` sockets before any of them counts against the connection limit.
_ACCEPT_BATCH_SIZE = 16
_LISTEN_BACKLOG = 2048
_LAST_SECONDS = 5  # after the drain, for the last answers to be sent
_IDLE_SECONDS = 75  # longer than load balancers keep a connection, so that they close it first


def serve(settings: ServerSettings) -> None:
    """Serve until a signal comes, and then finish the open requests."""
    with _bound(settings.host, settings.port) as listener:
        if not settings.allows_address(listener.getsockname()[0]):
            raise RaymtError(
                f"--host {settings.host} accepts connections from other machines, and there is no "
                f"API key. Set {KEY_VARIABLE}, or pass --allow-anonymous to serve without one."
            )
        asyncio.run(_run(app := create_app(settings), listener))
    if not app.state.service.is_idle:  # Python would wait for a thread that nobody else waits for
        os._exit(0)


async def _run(app: FastAPI, listener: socket.socket) -> None:
    # uvicorn would report an error in the lifespan with a traceback.
    async with app.router.lifespan_context(app):
        gc.freeze()  # or each full collection would walk through torch, while requests wait
        await _Server(app).serve([listener])


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        self._service: Service = app.state.service
        connection_limit = get_connection_limit(self._service.settings.max_requests)
        protocol_factory = partial(LimitedProtocol, connection_limit=connection_limit)
        config = uvicorn.Config(
            app,
            http=cast(type[asyncio.Protocol], protocol_factory),
            backlog=_ACCEPT_BATCH_SIZE,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,  # it would show query strings
            server_header=False,
            h11_max_incomplete_event_size=_HEAD_BYTES,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=int(self._service.settings.drain) + _LAST_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Drain on a signal. uvicorn's own method raises it again afterwards, as if it killed."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, self.handle_exit)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_LISTEN_BACKLOG)  # enlarges only the kernel's queue
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        model, name = self._service.versions.current.id, f"[{host}]" if ":" in host else host
        log.info("Serving model %s at http://%s:%d", model, name, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._service.settings.drain
        log.info("Stopping. Open requests have %g seconds to finish.", seconds)
        asyncio.get_running_loop().call_later(seconds, self._service.abandon_all)
        await super().shutdown(sockets)


def _bound(host: str, port: int) -> socket.socket:
    """Return a bound socket, which refuses connections until the model is open."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda own: own[0])  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cure = "Give --host an address of this machine, such as 127.0.0.1, or 0.0.0.0 for all."
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            cure = "Give another --port, or --port 0 for any free one."
        reason = getattr(error, "strerror", None) or "it is not a host's name"
        raise RaymtError(f"Cannot listen on '{host}', port {port}: {reason}. {cure}") from None
    return listener
