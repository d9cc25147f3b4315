"""Put the ASGI application together. uvicorn and Ray Serve both run it."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from raymt.serving import api_docs, operations, page, routes
from raymt.serving.gate import Gate, error_response
from raymt.serving.kept_files import FileStore
from raymt.serving.service import Service
from raymt.serving.settings import ServerSettings
from raymt.version import VERSION

_TURN_SECONDS = 0.0003  # Python's own is 0.005


def create_app(settings: ServerSettings, file_store: FileStore | None = None) -> FastAPI:
    """Return the application. Its lifespan opens the model, and raises a `RaymtError` if it cannot.

    It holds locks and metrics, so create it in the process that runs it. `file_store` replaces the
    process's memory as the store of translated files.
    """
    app = FastAPI(
        title="raymt",
        description="Machine translation over LibreTranslate's protocol.",
        version=VERSION,
        lifespan=_lifespan,
        docs=None,  # FastAPI's own pages load their scripts from a CDN
        redirect_slashes=False,
        exception_handlers={HTTPException: _http_error},
    )
    app.openapi_version = api_docs.OPENAPI_VERSION
    app.state.service = service = Service(settings, file_store)
    for router in (routes.router, operations.router, api_docs.router, page.router):
        app.include_router(router)
    app.add_middleware(Gate, service=service)
    if origins := [origin.rstrip("/") for origin in settings.allow_origin]:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    service.start()
    with _quiet_about_documents(), _short_turns():
        try:
            yield
        finally:
            await asyncio.to_thread(service.stop)


@contextmanager
def _quiet_about_documents() -> Iterator[None]:
    """Keep a client's document out of the log: warnings may quote it, and progress is noise."""

    def is_not_progress(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    # A logger's filter does not see its children's records, and only progress goes to the parent.
    parent, documents = map(logging.getLogger, ("raymt", "raymt.inference.documents"))
    level = documents.level
    documents.setLevel(logging.ERROR)
    parent.addFilter(is_not_progress)
    try:
        yield
    finally:
        parent.removeFilter(is_not_progress)
        documents.setLevel(level)


@contextmanager
def _short_turns() -> Iterator[None]:
    """Make Python switch threads more often.

    The model's thread gives up the interpreter's lock at each of a search's thousands of
    operations. While another thread parses a long document, it waits a whole turn to get it back.
    """
    before = sys.getswitchinterval()
    sys.setswitchinterval(_TURN_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


async def _http_error(_request: Request, error: HTTPException) -> Response:
    """Word the framework's own errors, such as an unknown path, as all the others."""
    response = error_response(error.status_code, f"{error.detail.rstrip('.')}. See /docs.")
    response.headers.update(error.headers or {})
    return response
