"""The routes for those who run the server: health, readiness and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from raymt.serving.failures import Refusal
from raymt.serving.routes import service_of

router = APIRouter(tags=["Operations"])


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> dict[str, str]:
    """Answer 200 while the process works, however busy it is, and 503 if it needs a restart."""
    if not request.app.state.service.is_healthy:
        raise Refusal(503, "The thread that runs the model has ended. Restart the server.")
    return {"status": "ok"}


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(request: Request) -> dict[str, str]:
    """Answer 200, with the id of the model that is served, if the server can translate."""
    return await health(request) | {"model": service_of(request).versions.current.id}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Give the metrics in Prometheus's text format."""
    content = generate_latest(request.app.state.service.metrics.registry)
    return Response(content, media_type=CONTENT_TYPE_LATEST)
