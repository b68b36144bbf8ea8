"""The routes that probes, routers and operators read."""

import asyncio
import time

from starlette.responses import Response

from graft._core import __version__
from graft.errors import EngineStoppedError
from graft.server.context import Context
from graft.server.metrics import CONTENT_TYPE
from graft.server.operations.models import find_model, list_models
from graft.server.transport.replies import JsonResponse
from graft.server.transport.request_tracker import RequestTracker
from graft.server.transport.routes import Routes


def add_status_routes(routes: Routes, context: Context, tracker: RequestTracker) -> None:
    started = int(time.time())

    async def health() -> Response:
        _check_health(context)
        if failures := context.model.engine.stats().replica_failures:
            return JsonResponse({"replicas": len(failures), "lost": list(filter(None, failures))})
        return Response()

    async def version() -> Response:
        return JsonResponse({"version": __version__})

    async def load() -> Response:
        return JsonResponse({"server_load": tracker.num_requests})

    async def metrics() -> Response:
        tracker.metrics.show_adapters(*tracker.busy_adapters())
        return Response(await asyncio.to_thread(tracker.metrics.text), media_type=CONTENT_TYPE)

    async def models() -> Response:  # on a thread: it reads the folder of adapters
        return await asyncio.to_thread(lambda: JsonResponse(list_models(context, started)))

    async def model(name: str) -> Response:
        if not name:  # the list's path, with a slash after it
            return await models()
        return JsonResponse(await asyncio.to_thread(find_model, context, started, name))

    routes.get("/health", "Whether the engine works", health)
    for method in ("GET", "POST"):
        routes.get("/ping", "The same, for SageMaker", health, method)
    routes.get("/version", "graft's version", version)
    routes.get("/load", "The number of open requests", load)
    routes.get("/metrics", "Prometheus metrics", metrics)
    routes.get("/v1/models", "The base model's names and the adapters", models)
    routes.get_one("/v1/models/{id:path}", "One entry of that list", model)


def _check_health(context: Context) -> None:
    """Never waits for a step or for a thread."""
    engine, limit = context.model.engine, context.args.max_step_seconds
    if failure := engine.failure():
        raise EngineStoppedError(failure)
    if (seconds := engine.stats().step_seconds_so_far) > limit:
        raise EngineStoppedError(
            f"The engine has been in one step for {seconds:.0f} seconds. Restart the server, or "
            "raise --max-step-seconds if its steps take that long."
        )
