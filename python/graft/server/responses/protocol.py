"""The types of a request's fields. Hints, such as prompt_cache_key and user, are ignored."""

# pydantic copies mutable defaults.
# ruff: noqa: RUF012

import uuid
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.server.itemized.protocol import BY_TYPE, FAIL_FAST, Fields, ItemizedRequest, or_string
from graft.server.openai.protocol import Strings, one_of
from graft.server.transport.body import RequestBody

_MAX_METADATA_KEYS = 16


class TextPart(Fields):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class InputImage(Fields):
    """`detail` has no effect: the model's own processor sizes an image."""

    unsupported: ClassVar = {"file_id": ()}

    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


ContentPart = TextPart | RefusalPart | InputImage
_Parts = Annotated[list[Annotated[ContentPart, BY_TYPE]], FAIL_FAST]
_Content = Annotated[_Parts, or_string(lambda text: {"type": "input_text", "text": text})]


class _Item(Fields):
    id: str = Field(default_factory=lambda: f"item_{uuid.uuid4().hex}")
    status: Literal["in_progress", "completed", "incomplete"] = "completed"


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ReasoningPart(Fields):
    type: str
    text: str


class ReasoningItem(_Item):
    """`encrypted_content` is ignored, since only the server that wrote it can read it."""

    type: Literal["reasoning"]
    summary: Annotated[list[ReasoningPart], FAIL_FAST] = []
    content: Annotated[list[ReasoningPart], FAIL_FAST] = []


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    """Messages and references may leave out their type."""
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = "id" in item and "role" not in item
        return item | {"type": "item_reference" if is_reference else "message"}
    return item


InputItem = MessageItem | CallItem | CallOutputItem | ReasoningItem
_GivenItem = Annotated[InputItem | ItemReference, BY_TYPE, BeforeValidator(_with_type)]
_Items = Annotated[list[_GivenItem], FAIL_FAST]


class FunctionTool(Fields):
    """The model sees every tool from the start, even one with defer_loading."""

    unsupported: ClassVar = {"allowed_callers": (["direct"],), "async": (False,)}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class NamedFunction(Fields):
    type: Literal["function"]
    name: str


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], FAIL_FAST]


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    """Every schema is enforced, whatever `strict` is."""

    type: Literal["json_schema"]
    name: str = "response"
    schema_: Json = Field(alias="schema")


class TextConfig(Fields):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")


class ReasoningConfig(Fields):
    """`summary` has no effect: a reply holds the reasoning itself."""

    unsupported: ClassVar = {"context": ("auto",), "mode": ("standard",), "experimental": ({},)}

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(ItemizedRequest):
    unsupported: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "enable_response_messages": (False,),
        "top_logprobs": (0,),
        **dict.fromkeys(("conversation", "moderation", "previous_input_messages", "prompt"), ()),
    }
    own_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[_Items, or_string(lambda text: {"role": "user", "content": text})] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Annotated[list[FunctionTool], FAIL_FAST] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedFunction | AllowedTools,
        one_of("none, auto, required, a function, or allowed_tools that are functions"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include_reasoning: bool = True
    include: Strings = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}
    stream_options: Json | None = None  # no effect

    @field_validator("metadata", mode="before")
    @classmethod
    def _bound_metadata(cls, given: object) -> object:
        """Checked first, or a huge object would cost an error for each of its values."""
        if isinstance(given, dict) and len(given) > _MAX_METADATA_KEYS:
            raise ValueError(f"it may have at most {_MAX_METADATA_KEYS} keys")
        return given

    def reworded(self, error: InvalidRequestError) -> InvalidRequestError:
        if error.param == "input_tokens" and self.truncation == "auto":
            return InvalidRequestError(f'{error} truncation "auto" is not supported.', "truncation")
        return super().reworded(error)


class RetrieveQuery(RequestBody):
    stream: Literal["false"] = "false"  # only a background response can be streamed again


class InputItemsQuery(RequestBody):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
