"""Run the server's application on Ray Serve, in several replicas. `cluster/serve.yaml` uses it."""

import asyncio
import gc
import random
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext
from dataclasses import fields
from typing import Any

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica
from ray.util.metrics import Gauge

from raymt.errors import RaymtError, suggest
from raymt.messages import showing_messages
from raymt.serving.kept_files import FilesInMemory
from raymt.serving.settings import KEY_VARIABLE, ServerSettings

_METRICS_SECONDS = 2  # between reports; Ray forgets a gauge that is not set for a while
_FILE_STORE_TIMEOUT_SECONDS = 60
_REQUIRE_KEY = "require_key"
# Options of `raymt serve` that `args` may not have, and what takes the place of each.
_ELSEWHERE = {
    "host": "Set http_options.host.",
    "port": "Set http_options.port.",
    "replicated": "It is always on, so leave it out.",
    "api_key": f"Ray logs and shows `args`. Set {KEY_VARIABLE} on each node, to a new key.",
}


def build(args: Mapping[str, Any]) -> Any:
    """Return the Serve application for the `args` of a Serve config.

    Ray may call this on any node, so only the replicas open the model and read the API key.
    """
    options = dict(args)
    require_key = options.pop(_REQUIRE_KEY, False)
    if not isinstance(require_key, bool):
        raise RaymtError(f"args.{_REQUIRE_KEY} must be true or false.")
    settings = _settings_from(options)
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="server",
        # Ray's default of 5 would leave little to batch. Going over the replica's own limit lets
        # it word its refusals itself, and answer /health while it is full.
        max_ongoing_requests=2 * settings.max_requests,
        max_queued_requests=settings.max_requests,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        request_router_config={"request_router_class": _AnyNodeRouter},
        graceful_shutdown_timeout_s=settings.drain,
    )
    if settings.download_folder:
        return deployment.bind(options, require_key)
    files = serve.deployment(FilesInMemory, name="files", ray_actor_options={"num_cpus": 0})
    return deployment.bind(options, require_key, files.bind())


class _RemoteFileStore:
    """A client of the `files` deployment, so that any replica can serve any download."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    def put(self, token: str, content: bytes) -> None:
        self._handle.put.remote(token, content).result(timeout_s=_FILE_STORE_TIMEOUT_SECONDS)

    def get(self, token: str) -> bytes | None:
        response = self._handle.get.remote(token)
        content: bytes | None = response.result(timeout_s=_FILE_STORE_TIMEOUT_SECONDS)
        return content


class _AnyNodeRouter(FIFOMixin, RequestRouter):
    """Sends a request to the less busy of two random replicas, whichever nodes they are on.

    Ray's own router prefers a replica on the proxy's node for as long as that has room. It would
    fill that one until it refuses requests, while the others stay idle.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Ray spins while all are full
        pair = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        return [pair] if pair else []


class _Replica:
    """One copy of the application, with its own model, queue and metrics."""

    def __init__(
        self, options: Mapping[str, Any], require_key: bool, files: DeploymentHandle | None = None
    ) -> None:
        self._running = AsyncExitStack()
        self._file_store = None if files is None else _RemoteFileStore(files)
        self._settings = _settings_from(options)
        if require_key and self._settings.api_key is None:
            raise RaymtError(
                f"args.{_REQUIRE_KEY} is set, and this node has no API key. Set {KEY_VARIABLE} "
                "where Ray starts on each node."
            )
        # Ray has no public accessor for the proxy's address.
        host = _get_global_client().http_config.host
        if not self._settings.allows_address(host):
            raise RaymtError(
                f"http_options.host is {host}, and this node has no API key. Set {KEY_VARIABLE} "
                "where Ray starts on each node, or set args.allow_anonymous to serve without one."
            )

    async def __serve_build_asgi_app__(self) -> FastAPI:
        """Create and start the application.

        Ray would run its lifespan too, but `serve status` would then not say why that failed.
        """
        # torch loads only here, once Ray has limited the threads to the replica's CPUs.
        from raymt.serving.app import create_app

        app = create_app(self._settings, self._file_store)
        self._service = app.state.service
        self._running.enter_context(showing_messages())
        await self._running.enter_async_context(app.router.lifespan_context(app))
        app.router.lifespan_context = lambda _app: nullcontext()
        reporting = asyncio.create_task(_report_metrics(self._service.metrics.registry))
        self._running.callback(reporting.cancel)
        gc.freeze()  # or each full collection would walk through torch, while requests wait
        return app

    def check_health(self) -> None:
        """Raise if the replica can no longer translate, so that Ray replaces it."""
        if not self._service.is_healthy:
            raise RuntimeError("The thread that runs the model has ended.")

    async def __del__(self) -> None:
        """Stop the application. Ray awaits this after the last open request."""
        await self._running.aclose()


async def _report_metrics(registry: CollectorRegistry) -> None:
    """Keep copying a replica's metrics into Ray's, since /metrics reaches a random replica."""
    replica = {"replica": serve.get_replica_context().replica_id.unique_id}
    gauges: dict[str, Gauge] = {}
    while True:
        for family in registry.collect():
            for name, labels, value, *_ in family.samples:
                if name.startswith("raymt_") and not name.endswith("_created"):
                    if name not in gauges:
                        gauges[name] = Gauge(name, family.documentation, (*labels, *replica))
                    gauges[name].set(value, labels | replica)
        await asyncio.sleep(_METRICS_SECONDS)


def _settings_from(options: Mapping[str, Any]) -> ServerSettings:
    """Check the names, types and values of the options, and return them as settings."""
    known = [field.name for field in fields(ServerSettings) if field.name not in _ELSEWHERE]
    for name in options:
        if name in _ELSEWHERE:
            raise RaymtError(f"args.{name} cannot be set on Ray Serve. {_ELSEWHERE[name]}")
        if name not in known:
            raise RaymtError(f"args.{name} is unknown. {suggest(name, [*known, _REQUIRE_KEY])}")
    if not options.get("model"):
        raise RaymtError("args.model is missing. Set it to a model that every node can read.")
    try:
        return TypeAdapter(ServerSettings).validate_python(dict(options))
    except RaymtError as refusal:  # which names an option of the command line
        message = re.sub(
            r"^--\S+", lambda name: f"args.{name[0][2:].replace('-', '_')}", str(refusal)
        )
        raise RaymtError(message) from None
    except ValidationError as failure:
        error = failure.errors()[0]
    wanted = "Input should be a list" if error["type"] == "tuple_type" else error["msg"]
    raise RaymtError(f"args.{error['loc'][0]} cannot be {error['input']!r}. {wanted}.")
