"""The fields of the pooling routes."""

from typing import Annotated, Any, Literal, cast

from pydantic import AliasChoices, Field

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.server.openai.bound_request import check_count
from graft.server.openai.protocol import (
    ConversationFields,
    ModelRequest,
    Objects,
    Strings,
    TokenIds,
    one_of,
)
from graft.server.pooling.encoding import EmbedDtype, Endianness
from graft.types.pooling_params import PoolingTask

_FAIL_FAST = Field(fail_fast=True)
_Conversations = Annotated[list[Objects], _FAIL_FAST]
_Inputs = Annotated[
    str | Strings | TokenIds | Annotated[list[TokenIds], _FAIL_FAST] | Objects | _Conversations,
    one_of("a string, a list of token ids or of messages, or a list of one of those"),
]
_ScoreInputs = Annotated[
    str | Json | Annotated[list[str | Json], _FAIL_FAST],
    one_of('a string, {"text": ...}, or a list of those'),
]


class PoolingFields(ModelRequest):
    truncate_prompt_tokens: int | None = None
    # These models are trained on the start of an overlong text.
    truncation_side: Literal["left", "right"] = "right"
    padding: Literal["do_not_pad"] | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax")
    )
    add_special_tokens: bool | None = None  # true, unless a chat template lays out the input
    prompt_name: str | None = None


class InputRequest(PoolingFields, ConversationFields):
    input: _Inputs | None = None
    messages: Annotated[
        Objects | _Conversations | None, one_of("a list of messages, or a list of such lists")
    ] = None  # type: ignore[assignment]
    add_generation_prompt: bool = False

    def num_sequences(self) -> int:
        given = self.messages if self.input is None else self.input
        return len(given) if given and _is_batch(given) else 1

    @property
    def field_name(self) -> str:
        return "messages" if self.input is None else "input"

    def sources(self) -> list[Any]:
        """The inputs, which are all texts, all lists of token ids, or all conversations."""
        if (self.messages is None) == (self.input is None):
            raise InvalidRequestError("Send either input or messages.", "input")
        name, given = self.field_name, self.messages if self.input is None else self.input
        if given == []:
            raise InvalidRequestError(f"{name} is an empty list. Send at least one item.", name)
        check_count(name, self.num_sequences())
        return cast("list[Any]", given if _is_batch(given) else [given])

    def conversations(self) -> list[list[Json]]:
        """Empty unless the inputs are conversations."""
        sources = self.sources()
        lists = (one for one in sources if isinstance(one, list) and one)
        return sources if self.input is None or isinstance(next(lists, [0])[0], dict) else []


class ClassifyRequest(InputRequest):
    pass


class EmbeddingRequest(InputRequest):
    dimensions: int | None = None
    input_type: str | None = None  # such as query or document, which picks the model's prompt
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: EmbedDtype = "float32"
    endianness: Endianness = "native"


class PoolingRequest(EmbeddingRequest):
    task: PoolingTask | None = None


class CohereEmbedRequest(ModelRequest):
    texts: Strings | None = None
    inputs: Objects | None = None
    images: Strings | None = None
    input_type: str | None = None
    output_dimension: int | None = None
    embedding_types: Annotated[
        list[Literal["float", "base64", "binary", "ubinary"]], _FAIL_FAST
    ] = Field([])
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = None

    def num_sequences(self) -> int:
        return len(self.texts or self.inputs or ())


class PairFields(PoolingFields):
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    instruction: str | None = None  # a variable of the template
    chat_template_kwargs: Json = Field({})


class ScoreRequest(PairFields):
    """vLLM has had three names for the queries, and four for the documents."""

    queries: _ScoreInputs | None = None
    text_1: _ScoreInputs | None = None
    data_1: _ScoreInputs | None = None
    documents: _ScoreInputs | None = None
    items: _ScoreInputs | None = None
    text_2: _ScoreInputs | None = None
    data_2: _ScoreInputs | None = None

    def num_sequences(self) -> int:
        given = self.documents or self.items or self.text_2 or self.data_2
        return len(given) if isinstance(given, list) else 1

    def names(self) -> tuple[str, str]:
        """The fields that hold the queries and the documents."""
        return (
            self._only("queries", "text_1", "data_1"),
            self._only("documents", "text_2", "data_2", "items"),
        )

    def _only(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"Send exactly one of {', '.join(names)}.", names[0])
        return given[0]


class RerankRequest(PairFields):
    query: Annotated[str | Json, one_of('a string or {"text": ...}')]
    documents: _ScoreInputs
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    rank_fields: Annotated[list[Literal["text"]], _FAIL_FAST] = Field([])

    def num_sequences(self) -> int:
        return len(self.documents) if isinstance(self.documents, list) else 1


def _is_batch(given: object) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
