"""The routes that run the model."""

from collections.abc import Callable
from typing import TypeVar

from starlette.responses import Response

from graft.server.chat import ChatExchange
from graft.server.classify import ClassifyExchange
from graft.server.completions import CompletionExchange
from graft.server.context import Context, Target
from graft.server.protocol import ChatRequest, ClassifyRequest, CompletionRequest, ModelRequest
from graft.server.responses import AnyExchange, ModelResponse
from graft.server.routes import Call, Routes

_Request = TypeVar("_Request", bound=ModelRequest)


def add_api_routes(routes: Routes, context: Context) -> None:
    def add(
        path: str,
        summary: str,
        schema: type[_Request],
        make_exchange: Callable[[Target, _Request, str], AnyExchange],
    ) -> None:
        async def respond(call: Call[_Request]) -> Response:
            async def prepare(target: Target) -> AnyExchange:
                exchange = await call.run(
                    lambda: make_exchange(target, call.fields, call.request_id)
                )
                call.watch(exchange.generations)
                return exchange

            return ModelResponse(context, call.fields.model, prepare)

        routes.post(path, summary, schema, respond)

    add("/v1/completions", "Continue a prompt", CompletionRequest, CompletionExchange)
    add("/v1/chat/completions", "Answer a conversation", ChatRequest, ChatExchange)
    add("/classify", "Score an adapter's labels", ClassifyRequest, ClassifyExchange)
