"""The routes that generate or tokenize."""

from collections.abc import Callable
from typing import TypeVar

from starlette.responses import Response

from graft.server.context import Context, Target
from graft.server.openai import protocol
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.chat import ChatExchange
from graft.server.openai.completions import CompletionExchange
from graft.server.openai.decision_protocol import DecisionRequest
from graft.server.openai.decisions import DecisionExchange
from graft.server.openai.scoring import ScoringExchange
from graft.server.openai.tokenization import DetokenizeExchange, TokenizeExchange, tokenizer_info
from graft.server.transport.exchange import Exchange
from graft.server.transport.replies import JsonResponse, ModelResponse
from graft.server.transport.routes import ParsedRequest, Routes

_Request = TypeVar("_Request", bound=protocol.ModelRequest)


def add_api_routes(routes: Routes, context: Context) -> None:
    def add(
        path: str,
        summary: str,
        schema: type[_Request],
        make_exchange: Callable[[BoundRequest[_Request]], Exchange],
    ) -> None:
        async def respond(call: ParsedRequest[_Request]) -> Response:
            async def prepare(target: Target) -> Exchange:
                bound = await BoundRequest.with_images(target, call.fields, call.request_id)
                exchange = await call.run(lambda: make_exchange(bound))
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
    add("/generative_scoring", "Score the next token", protocol.ScoringRequest, ScoringExchange)
    add("/v1/decisions", "Answer questions about an input", DecisionRequest, DecisionExchange)
    add("/tokenize", "Turn text into token ids", protocol.TokenizeRequest, TokenizeExchange)
    add("/detokenize", "Turn token ids into text", protocol.DetokenizeRequest, DetokenizeExchange)
    if context.args.enable_tokenizer_info_endpoint:
        routes.get("/tokenizer_info", "The tokenizer's settings and chat template", info)
