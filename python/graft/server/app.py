"""The routes."""

import asyncio
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from graft import __version__
from graft.errors import EngineStoppedError, GraftError
from graft.server.body import read_body
from graft.server.chat import ChatExchange
from graft.server.completions import CompletionExchange
from graft.server.context import Context
from graft.server.errors import ApiError, as_api_error
from graft.server.exchange import Exchange
from graft.server.models import list_models
from graft.server.responses import GenerationResponse, JsonResponse

# A body up to this size is parsed and tokenized in less time than a hand-off to a thread takes
# while the engine occupies every core.
_INLINE_BODY_BYTES = 4096


def create_app(context: Context) -> FastAPI:
    app = FastAPI(title="graft", version=__version__, openapi_url=None)
    started = int(time.time())
    for kind in (ApiError, GraftError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    async def generate(
        route: Callable[[Context, bytes, str | None], Exchange], request: Request
    ) -> Response:
        body = await read_body(request)
        header_id = request.headers.get("x-request-id")
        if len(body) <= _INLINE_BODY_BYTES:
            exchange = route(context, body, header_id)
        else:
            exchange = await asyncio.to_thread(route, context, body, header_id)
        return GenerationResponse(context.engine, exchange)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(CompletionExchange, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(ChatExchange, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse(list_models(context, started))

    @app.get("/health")
    async def health() -> Response:
        if failure := context.model.engine.failure():
            raise EngineStoppedError(failure)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    return app


async def _error_response(_: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JsonResponse(failure.body(), failure.status, headers)
