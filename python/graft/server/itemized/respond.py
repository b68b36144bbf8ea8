"""The steps from a parsed request to its response."""

from collections.abc import Callable
from typing import TypeVar

from starlette.responses import Response

from graft.chat.transcript import Transcript
from graft.errors import InvalidRequestError
from graft.runtime.model import Model
from graft.server.context import Context, Target
from graft.server.itemized.protocol import ItemizedRequest
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.protocol import ChatRequest
from graft.server.transport.exchange import Exchange
from graft.server.transport.replies import ModelResponse
from graft.server.transport.routes import ParsedRequest

_Request = TypeVar("_Request", bound=ItemizedRequest)
# A chat request, and the URLs of its images by their places in the original.
Restated = tuple[ChatRequest, dict[str, object]]


def respond(
    context: Context,
    call: ParsedRequest[_Request],
    restate: Callable[[Model], Restated],
    make_exchange: Callable[[BoundRequest[ChatRequest]], Exchange],
) -> Response:
    async def prepare(target: Target) -> Exchange:
        try:
            chat, urls = await call.run(lambda: restate(target.model))
            images = await target.model.images.of_sources_async(urls, chat.mm_processor_kwargs)
            bound = BoundRequest(target, chat, call.request_id, images)
            exchange = await call.run(lambda: make_exchange(bound))
            for generation in exchange.generations:
                await generation.ready()
        except InvalidRequestError as error:
            raise call.fields.reworded(error) from error
        call.watch(exchange.generations)
        return exchange

    return ModelResponse(context, call.fields.model, prepare)


def new_transcript(model: Model, *, has_tools: bool) -> Transcript:
    takes = model.chat_template.takes_later_system_messages(has_tools=has_tools)
    return Transcript(takes_later_system_messages=takes)
