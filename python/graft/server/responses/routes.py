"""POST /v1/responses, and the routes of stored responses."""

import asyncio
import functools
import json
from collections.abc import Callable

from starlette.responses import Response

from graft.server.context import Context
from graft.server.itemized.exchange import CountExchange
from graft.server.itemized.respond import respond
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.protocol import ChatRequest
from graft.server.responses.decoder import restate
from graft.server.responses.encoder import ResponsesExchange
from graft.server.responses.history import History, page_of
from graft.server.responses.protocol import InputItemsQuery, ResponsesRequest, RetrieveQuery
from graft.server.responses.store import ResponseStore
from graft.server.transport.exchange import Exchange
from graft.server.transport.replies import JsonResponse
from graft.server.transport.routes import ParsedRequest, Routes

_Call = ParsedRequest[ResponsesRequest]
_ONE = "/v1/responses/{response_id}"


def add_responses_routes(routes: Routes, context: Context) -> None:
    store = ResponseStore(context.args.response_store_bytes)

    async def answer(
        call: _Call, make_exchange: Callable[[History, BoundRequest[ChatRequest]], Exchange]
    ) -> Response:
        history = await call.run(lambda: History(call.fields, store))
        return respond(
            context,
            call.with_more_bytes(history.num_stored_bytes),
            functools.partial(restate, call.fields, history),
            functools.partial(make_exchange, history),
        )

    async def create(call: _Call) -> Response:
        return await answer(call, functools.partial(ResponsesExchange, call.fields, store))

    async def count(call: _Call) -> Response:
        return await answer(call, lambda _, to: CountExchange(to, object="response.input_tokens"))

    async def retrieve(response_id: str, _: RetrieveQuery) -> Response:
        return Response(store.get(response_id).body, media_type="application/json")

    async def delete(response_id: str) -> Response:
        store.delete(response_id)
        return JsonResponse({"id": response_id, "object": "response.deleted", "deleted": True})

    async def input_items(response_id: str, query: InputItemsQuery) -> Response:
        return await asyncio.to_thread(_list_items, store.get(response_id).input_items, query)

    routes.post("/v1/responses", "Answer in OpenAI's Responses API", ResponsesRequest, create)
    routes.post("/v1/responses/input_tokens", "Count a prompt's tokens", ResponsesRequest, count)
    routes.query_one(_ONE, "A stored response", RetrieveQuery, retrieve)
    routes.get_one(_ONE, "Delete a stored response", delete, "DELETE")
    routes.query_one(f"{_ONE}/input_items", "A response's input", InputItemsQuery, input_items)


def _list_items(encoded: bytes, query: InputItemsQuery) -> Response:
    items = json.loads(encoded)[:: 1 if query.order == "asc" else -1]
    return JsonResponse(page_of(items, query.after, query.limit))
