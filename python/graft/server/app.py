"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from graft import __version__
from graft.errors import EngineStoppedError, GraftError
from graft.server.body import parse_body, read_body
from graft.server.chat import ChatExchange
from graft.server.classify import ClassifyExchange
from graft.server.completions import CompletionExchange
from graft.server.context import Context, Target
from graft.server.errors import ApiError, as_api_error
from graft.server.lora_routes import load_adapter, unload_adapter
from graft.server.models import list_models
from graft.server.protocol import (
    ChatRequest,
    ClassifyRequest,
    CompletionRequest,
    LoadRequest,
    ModelRequest,
    UnloadRequest,
)
from graft.server.responses import AnyExchange, JsonResponse, ModelResponse

_T = TypeVar("_T")
_Request = TypeVar("_Request", bound=ModelRequest)

# A body up to this size is parsed and tokenized in less time than a hand-off to a thread takes
# while the engine occupies every core.
_INLINE_BODY_BYTES = 4096


def create_app(context: Context) -> FastAPI:
    app = FastAPI(title="graft", version=__version__, openapi_url=None)
    started = int(time.time())
    for kind in (ApiError, GraftError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _run_model(context, request, CompletionRequest, CompletionExchange)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _run_model(context, request, ChatRequest, ChatExchange)

    @app.post("/classify")
    async def classify(request: Request) -> Response:
        return await _run_model(context, request, ClassifyRequest, ClassifyExchange)

    @app.get("/v1/models")
    def models() -> Response:  # on a thread: it reads the folder of adapters
        return JsonResponse(list_models(context, started))

    if context.args.allow_runtime_lora_updating:

        @app.post("/v1/load_lora_adapter")
        async def load(request: Request) -> Response:
            return await load_adapter(context, parse_body(await read_body(request), LoadRequest))

        @app.post("/v1/unload_lora_adapter")
        async def unload(request: Request) -> Response:
            return await unload_adapter(
                context, parse_body(await read_body(request), UnloadRequest)
            )

    @app.get("/health")
    async def health() -> Response:
        if failure := context.model.engine.failure():
            raise EngineStoppedError(failure)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    return app


async def _run_model(
    context: Context,
    request: Request,
    schema: type[_Request],
    route: Callable[[Target, _Request, str | None], AnyExchange],
) -> Response:
    body = await read_body(request)
    header_id = request.headers.get("x-request-id")

    async def run(work: Callable[[], _T]) -> _T:
        return work() if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(work)

    fields = await run(lambda: parse_body(body, schema))
    return ModelResponse(
        context, fields.model, lambda target: run(lambda: route(target, fields, header_id))
    )


async def _error_response(_: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JsonResponse(failure.body(), failure.status, headers)
