"""The middleware that every request passes: it bounds the body, answers errors, and counts."""

import asyncio
import logging
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raymt.errors import RaymtError
from raymt.serving.failures import Refusal, busy, describe_failure
from raymt.serving.service import CLIENT_LEFT, Service
from raymt.serving.settings import MEGABYTE

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 60  # for a whole body to arrive
_LINGER_SECONDS = 5  # for the rest of a refused body
_QUEUED = ("/translate", "/translate_file", "/detect")


class Gate:
    """Reads each body within the limits before the application sees it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._most_bytes = int(service.settings.max_body * MEGABYTE)
        self._arriving = 0  # bytes of all the bodies that are not yet complete

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, is_arriving = time.perf_counter(), None, True

        async def noting_end() -> Message:
            nonlocal is_arriving
            message = await receive()
            is_arriving = message.get("more_body", False)
            return message

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if self._service.is_full and scope["path"].endswith(_QUEUED):
                raise busy()
            body = await self._read_body(scope, noting_end)
            await self._app(scope, _replaying(body, receive), noting_status)
        except Exception as error:
            refusal = _as_refusal(error)
            if status is None:
                answer = _lingering(noting_status, receive) if is_arriving else noting_status
                await error_response(refusal.status, str(refusal))(scope, receive, answer)
        finally:
            self._record(scope, status or CLIENT_LEFT, time.perf_counter() - started)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        declared = Headers(scope=scope).get("content-length", "")
        self._check_size(float(declared) if declared.isdecimal() else 0)
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(CLIENT_LEFT, "The client has left.")
                    body += message.get("body", b"")
                    self._arriving += len(message.get("body", b""))
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
                    if self._arriving > self._most_bytes * self._service.settings.max_requests:
                        raise busy()
        except TimeoutError:
            raise Refusal(408, f"The body took over {_UPLOAD_SECONDS} s. Send it again.") from None
        finally:
            self._arriving -= len(body)

    def _check_size(self, size: float) -> None:
        if size > self._most_bytes:
            limit = self._service.settings.max_body
            raise Refusal(413, f"The request is over the limit of {limit:g} MB. Send it in parts.")

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        """Count a request under its route. Its own path and query may hold a user's text."""
        early = next((path for path in _QUEUED if scope["path"].endswith(path)), "other")
        route = getattr(scope.get("route"), "path", early)
        self._service.metrics.requests.labels(route, status).inc()
        if status < 400:
            self._service.metrics.seconds.labels(route).observe(seconds)
        if self._service.settings.access_log:
            client = (scope.get("client") or "-")[0]
            log.info("%s %s %d %.0f ms", client, route, status, 1000 * seconds)


def error_response(status: int, message: str) -> JSONResponse:
    """Return an error as LibreTranslate words it."""
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RaymtError):
        return Refusal(400, str(error))
    log.error("A request failed. %s", describe_failure(error))
    return Refusal(500, "The server failed on this request. Its log says where.")


def _lingering(send: Send, receive: Receive) -> Send:
    """Return a `send` that answers at once, and then lets the rest of the request's body pass.

    Most clients send all of a body before they read. If the connection closed meanwhile, they
    would see a reset in place of the answer.
    """

    async def send_and_wait(message: Message) -> None:
        if message["type"] != "http.response.body":
            return await send(message)
        await send({**message, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body", "body": b""})

    return send_and_wait


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives the body once more, and then whatever follows it."""
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
