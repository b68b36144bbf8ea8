"""POST /v1/messages and /v1/messages/count_tokens."""

import functools

from starlette.responses import Response

from graft.server.anthropic.decoder import restate
from graft.server.anthropic.encoder import MessagesExchange
from graft.server.anthropic.errors import AnthropicDialect
from graft.server.anthropic.protocol import CountTokensRequest, MessagesRequest
from graft.server.context import Context
from graft.server.itemized.exchange import CountExchange
from graft.server.itemized.respond import respond
from graft.server.transport.routes import ParsedRequest, Routes


def add_anthropic_routes(routes: Routes, context: Context) -> None:
    async def create(call: ParsedRequest[MessagesRequest]) -> Response:
        return respond(context, call, functools.partial(restate, call.fields), MessagesExchange)

    async def count(call: ParsedRequest[CountTokensRequest]) -> Response:
        return respond(context, call, functools.partial(restate, call.fields), CountExchange)

    routes.dialects.append(AnthropicDialect())
    routes.post("/v1/messages", "Answer in Anthropic's Messages API", MessagesRequest, create)
    routes.post("/v1/messages/count_tokens", "Count a prompt's tokens", CountTokensRequest, count)
