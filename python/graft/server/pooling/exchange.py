"""What the pooling routes share: their inputs, their limit and the frame of their reply."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from graft import _core
from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.pooling import Pooling
from graft.runtime.pooling_inputs import Field, InputMaker, InputOptions, truncation_of
from graft.runtime.prompts import make_prompt
from graft.server.openai.bound_request import MAX_TEXT_CHARACTERS, BoundRequest
from graft.server.openai.conversation import decode_conversation
from graft.server.openai.exchange import model_fields, prompt_usage
from graft.server.openai.protocol import ModelRequest
from graft.server.pooling.protocol import InputRequest, PoolingFields
from graft.server.transport.exchange import Exchange
from graft.server.transport.json_pieces import pieces
from graft.types.inputs import Prompt

_Request_co = TypeVar("_Request_co", bound=ModelRequest, covariant=True)

MAX_VALUES = 2**26  # in one reply, all of which are held until it is sent
# Writing this many floats takes as long as one of the tokens that reply_size() counts.
_VALUES_PER_TOKEN = 16
_PACKED_VALUES_PER_TOKEN = 128


@dataclass(frozen=True)
class BoundInputs(BoundRequest[_Request_co], Generic[_Request_co]):
    images_by_input: Sequence[Sequence["_core.Image"]] = ()  # if the inputs are conversations


class PoolingExchange(Exchange):
    pooling: Pooling

    def __init__(
        self, bound: BoundRequest[ModelRequest], pooling: Pooling, *, is_packed: bool = False
    ) -> None:
        """`is_packed` says that the reply has its values as bytes, and not as JSON numbers."""
        if pooling.num_values > MAX_VALUES:
            raise InvalidRequestError(
                f"The reply would hold {pooling.num_values} values, and may hold {MAX_VALUES}. "
                "Split the request.",
                "input",
            )
        self.pooling = pooling
        self._bound = bound
        self._indexes = range(len(pooling.prompts))
        self._values_per_token = _PACKED_VALUES_PER_TOKEN if is_packed else _VALUES_PER_TOKEN

    def reply_size(self) -> float:
        return len(self._indexes) + self.pooling.num_values / self._values_per_token

    def reply_text(self) -> str:
        return "".join(pieces(self.reply()))

    def _list(self, id_prefix: str, data: Iterable[object]) -> Json:
        return {
            "id": f"{id_prefix}-{self._bound.id}",
            "object": "list",
            "created": int(time.time()),
            **model_fields(self._bound.target),
            "data": data,
            "usage": prompt_usage(self.pooling.num_prompt_tokens),
        }


def input_options(bound: BoundRequest[PoolingFields], prompt_name: str | None) -> InputOptions:
    model, request = bound.target.model, bound.request
    truncation = truncation_of(model, request.truncate_prompt_tokens, request.truncation_side)
    special = request.add_special_tokens
    return InputOptions(special, truncation, prompt_name, bound.cache_salt, MAX_TEXT_CHARACTERS)


def input_prompts(bound: BoundInputs[InputRequest], prompt_name: str | None) -> list[Prompt]:
    model, request = bound.target.model, bound.request
    options, field = input_options(bound, prompt_name), Field(request.field_name)
    maker, conversations = InputMaker(model, options), request.conversations()
    if not conversations:
        return maker.of_sources(field, request.sources())
    decoded = (decode_conversation(request, bound.target.args, messages=m) for m in conversations)
    texts = maker.bounded(field, (one.render(model) for one in decoded))
    if not any(bound.images_by_input):
        return maker.of_rendered(field, texts)
    special = bool(request.add_special_tokens)
    with_images = bound.prompt_options(special, options.truncation, num_output_tokens=0)
    each = zip(texts, bound.images_by_input, strict=True)
    return [make_prompt(model, text, with_images, images) for text, images in each]
