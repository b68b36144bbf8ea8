"""The routes that pool. Each exists for any model, so that it can say why that does not fit."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.responses import Response

from graft import _core
from graft.errors import InvalidRequestError
from graft.server.context import Context, Target
from graft.server.openai.protocol import ModelRequest
from graft.server.pooling import protocol
from graft.server.pooling.classify import ClassifyExchange
from graft.server.pooling.cohere import CohereEmbedExchange
from graft.server.pooling.embeddings import AnyTaskExchange, EmbeddingExchange
from graft.server.pooling.exchange import BoundInputs, PoolingExchange
from graft.server.pooling.scores import RerankExchange, ScoreExchange
from graft.server.transport.exchange import Exchange
from graft.server.transport.replies import ModelResponse
from graft.server.transport.routes import ParsedRequest, Routes

_Request = TypeVar("_Request", bound=ModelRequest)

_MAX_IMAGES = 256  # before the last conversation, whose own are limited by --limit-mm-per-prompt


def add_pooling_routes(routes: Routes, context: Context) -> None:
    def add(
        path: str,
        summary: str,
        schema: type[_Request],
        make_exchange: Callable[[BoundInputs[_Request]], PoolingExchange],
    ) -> None:
        async def respond(call: ParsedRequest[_Request]) -> Response:
            async def prepare(target: Target) -> Exchange:
                images = await _images(target, call.fields)
                bound = BoundInputs(target, call.fields, call.request_id, images_by_input=images)
                exchange = await call.run(lambda: make_exchange(bound))
                call.watch_pooling(exchange.pooling)
                return exchange

            return ModelResponse(context, call.fields.model, prepare)

        routes.post(path, summary, schema, respond)

    add("/v1/embeddings", "Embed texts", protocol.EmbeddingRequest, EmbeddingExchange)
    add(
        "/v2/embed", "Embed texts, as Cohere does", protocol.CohereEmbedRequest, CohereEmbedExchange
    )
    add("/pooling", "Get the values of any pooling task", protocol.PoolingRequest, AnyTaskExchange)
    add("/classify", "Score the labels of texts", protocol.ClassifyRequest, ClassifyExchange)
    for path in ("/score", "/v1/score"):
        add(path, "Score pairs of texts", protocol.ScoreRequest, ScoreExchange)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        add(path, "Sort documents by relevance to a query", protocol.RerankRequest, RerankExchange)


async def _images(target: Target, request: ModelRequest) -> list[Sequence[_core.Image]]:
    if not isinstance(request, protocol.InputRequest):
        return []
    images: list[Sequence[_core.Image]] = []
    load, num_images = target.model.images.of_messages_async, 0
    for messages in request.conversations():
        if num_images >= _MAX_IMAGES:
            raise InvalidRequestError(
                f"The conversations have {_MAX_IMAGES} images or more. Split the request.",
                request.field_name,
            )
        images.append(await load(messages, request.mm_processor_kwargs))
        num_images += len(images[-1])
    return images
