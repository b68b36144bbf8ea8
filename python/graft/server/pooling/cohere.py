"""POST /v2/embed, which is Cohere's API."""

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.pooling import Pooling
from graft.runtime.pooling_inputs import (
    Field,
    InputMaker,
    InputOptions,
    prompt_name_for,
    truncation_of,
)
from graft.runtime.scoring import texts_of
from graft.server.openai.bound_request import MAX_TEXT_CHARACTERS, BoundRequest, check_count
from graft.server.pooling.encoding import to_base64, to_sign_bits
from graft.server.pooling.exchange import PoolingExchange
from graft.server.pooling.protocol import CohereEmbedRequest
from graft.server.transport.json_pieces import NumberRows
from graft.types.pooling_params import PoolingParams
from graft.types.sampling_params import INT32_MAX, checked_integer


class CohereEmbedExchange(PoolingExchange):
    def __init__(self, bound: BoundRequest[CohereEmbedRequest]) -> None:
        model, request = bound.target.model, bound.request
        task, name = model.pooling_task("embed"), "inputs" if request.texts is None else "texts"
        if request.images or (request.texts is None) == (request.inputs is None):
            raise InvalidRequestError(
                "Send either texts or inputs. Send images as messages to /v1/embeddings.", "texts"
            )
        texts = texts_of(name, getattr(request, name))
        check_count(name, len(texts))
        for field in ("output_dimension", "max_tokens"):
            if (value := getattr(request, field)) is not None:
                checked_integer(field, value, 1, INT32_MAX)
        prompts = InputMaker(model, _options(bound)).of_sources(Field(name), texts)
        longest = max(range(len(prompts)), key=lambda index: len(prompts[index].token_ids))
        if len(prompts[longest].token_ids) > (request.max_tokens or INT32_MAX):
            raise InvalidRequestError(
                f"{name}[{longest}] has more tokens than max_tokens. Set truncate to END.", name
            )
        params = PoolingParams(dimensions=request.output_dimension)
        super().__init__(bound, Pooling(model, task, prompts, params, request.priority))
        self._request = request

    def reply(self) -> Json:
        kinds = dict.fromkeys(self._request.embedding_types or ["float"])
        billed = {"input_tokens": self.pooling.num_prompt_tokens, "image_tokens": 0}
        return {
            "id": f"embd-{self._bound.id}",
            "embeddings": {kind: self._embeddings(kind) for kind in kinds},
            "texts": self._request.texts,
            "meta": {"api_version": {"version": "2"}, "billed_units": billed},
            "response_type": "embeddings_by_type",
        }

    def _embeddings(self, kind: str) -> NumberRows:
        values = map(self.pooling.values, self._indexes)
        if kind == "float":
            return NumberRows(one.tolist() for one in values)
        if kind == "base64":
            return NumberRows(to_base64(one, "float32", "little") for one in values)
        shift = 128 if kind == "binary" else 0
        return NumberRows([byte - shift for byte in to_sign_bits(one)] for one in values)


def _options(bound: BoundRequest[CohereEmbedRequest]) -> InputOptions:
    model, request = bound.target.model, bound.request
    cuts = request.truncate in ("START", "END") or (request.max_tokens and not request.truncate)
    size = (request.max_tokens or -1) if cuts else None
    return InputOptions(
        truncation=truncation_of(model, size, "left" if request.truncate == "START" else "right"),
        prompt_name=prompt_name_for(model, request.input_type) if request.input_type else None,
        cache_salt=bound.cache_salt,
        max_source_length=MAX_TEXT_CHARACTERS,
        remedy="set truncate to END",
    )
