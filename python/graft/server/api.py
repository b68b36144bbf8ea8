"""The routes that run the model."""

from collections.abc import Callable
from typing import TypeVar

from starlette.responses import Response

from graft.server import protocol
from graft.server.chat import ChatExchange
from graft.server.classify import ClassifyExchange
from graft.server.completions import CompletionExchange
from graft.server.context import Context, Target
from graft.server.order import Order
from graft.server.responses import AnyExchange, JsonResponse, ModelResponse
from graft.server.routes import Call, Routes
from graft.server.scoring import ScoringExchange
from graft.server.tokenization import DetokenizeExchange, TokenizeExchange, tokenizer_info

_Request = TypeVar("_Request", bound=protocol.ModelRequest)


def add_api_routes(routes: Routes, context: Context) -> None:
    def add(
        path: str,
        summary: str,
        schema: type[_Request],
        make_exchange: Callable[[Order[_Request]], AnyExchange],
    ) -> None:
        async def respond(call: Call[_Request]) -> Response:
            async def prepare(target: Target) -> AnyExchange:
                order = await Order.with_images(target, call.fields, call.request_id)
                exchange = await call.run(lambda: make_exchange(order))
                for generation in exchange.generations:
                    await generation.ready()
                call.watch(exchange.generations)
                return exchange

            return ModelResponse(context, call.fields.model, prepare)

        routes.post(path, summary, schema, respond)

    async def info() -> Response:
        return JsonResponse(tokenizer_info(context.model))

    add("/v1/completions", "Continue a prompt", protocol.CompletionRequest, CompletionExchange)
    add("/v1/chat/completions", "Answer a conversation", protocol.ChatRequest, ChatExchange)
    add("/classify", "Score an adapter's labels", protocol.ClassifyRequest, ClassifyExchange)
    add("/generative_scoring", "Score the next token", protocol.ScoringRequest, ScoringExchange)
    add("/tokenize", "Turn text into token ids", protocol.TokenizeRequest, TokenizeExchange)
    add("/detokenize", "Turn token ids into text", protocol.DetokenizeRequest, DetokenizeExchange)
    if context.args.enable_tokenizer_info_endpoint:
        routes.get("/tokenizer_info", "The tokenizer's settings and chat template", info)
