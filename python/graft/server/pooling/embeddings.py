"""POST /v1/embeddings and POST /pooling."""

from collections.abc import Iterable
from typing import ClassVar

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.pooling import Pooling
from graft.runtime.pooling_inputs import FOREIGN_IDS, prompt_name_for
from graft.server.pooling.encoding import item_bytes, to_base64, to_bytes
from graft.server.pooling.exchange import BoundInputs, PoolingExchange, input_prompts
from graft.server.pooling.protocol import EmbeddingRequest, PoolingRequest
from graft.server.transport.exchange import BinaryReply
from graft.server.transport.json_pieces import NumberRows, encode
from graft.types.pooling_params import PoolingParams


class EmbeddingExchange(PoolingExchange):
    id_prefix: ClassVar[str] = "embd"
    item_object: ClassVar[str] = "embedding"
    item_key: ClassVar[str] = "embedding"

    def __init__(self, bound: BoundInputs[EmbeddingRequest], task: str | None = "embed") -> None:
        model, request = bound.target.model, bound.request
        task, name = model.pooling_task(task), request.prompt_name
        if name is None and request.input_type is not None:
            name = prompt_name_for(model, request.input_type)
        prompts = input_prompts(bound, name)
        self._check_ids(bound)
        params = PoolingParams(request.use_activation, request.dimensions)
        pooling = Pooling(model, task, prompts, params, request.priority)
        super().__init__(bound, pooling, is_packed=request.encoding_format != "float")
        self._request = request

    def reply(self) -> Json:
        items: Iterable[Json] = (
            {"index": index, "object": self.item_object, self.item_key: self._encoded(index)}
            for index in self._indexes
        )
        return self._list(self.id_prefix, items if self.pooling.is_by_token else NumberRows(items))

    def binary_reply(self) -> BinaryReply | None:
        request = self._request
        if request.encoding_format in ("float", "base64"):
            return None
        values = map(self.pooling.values, self._indexes)
        body = (to_bytes(one, request.embed_dtype, request.endianness) for one in values)
        has_metadata = request.encoding_format == "bytes"
        return BinaryReply({"metadata": encode(self._metadata())} if has_metadata else {}, body)

    def _check_ids(self, bound: BoundInputs[EmbeddingRequest]) -> None:
        """OpenAI's clients may send the ids of OpenAI's tokenizer, which adds no special tokens."""
        request, tokenizer = bound.request, bound.target.model.tokenizer
        if request.add_special_tokens is False or request.conversations():
            return
        frame = {*tokenizer.frame.before, *tokenizer.frame.after}
        for index, ids in enumerate(request.sources()):
            if frame and not isinstance(ids, str) and frame.isdisjoint((ids[0], ids[-1])):
                raise InvalidRequestError(
                    f"input[{index}] lacks the special tokens that this model's tokenizer adds."
                    f"{FOREIGN_IDS} If you mean them as they are, set add_special_tokens to false.",
                    "input",
                )

    def _encoded(self, index: int) -> object:
        values, request = self.pooling.values(index), self._request
        if request.encoding_format == "base64":
            return to_base64(values, request.embed_dtype, request.endianness)
        return NumberRows(row.tolist() for row in values) if values.ndim > 1 else values.tolist()

    def _metadata(self) -> Json:
        """Says where each input's values are in a body of bytes."""
        request, items, end = self._request, [], 0
        form = {"embed_dtype": request.embed_dtype, "endianness": request.endianness}
        for index, values in enumerate(map(self.pooling.values, self._indexes)):
            start, end = end, end + values.size * item_bytes(request.embed_dtype)
            items.append(
                {"index": index, **form, "start": start, "end": end, "shape": values.shape}
            )
        return self._list(self.id_prefix, items)


class AnyTaskExchange(EmbeddingExchange):
    id_prefix, item_object, item_key = "pooling", "pooling", "data"

    def __init__(self, bound: BoundInputs[PoolingRequest]) -> None:
        super().__init__(bound, bound.request.task)

    def _check_ids(self, bound: BoundInputs[EmbeddingRequest]) -> None:
        """OpenAI has no such route."""
