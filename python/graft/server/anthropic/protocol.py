"""The types of a request's fields. Hints, such as cache_control and metadata, are ignored."""

# pydantic copies mutable defaults.
# ruff: noqa: RUF012

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from graft.base.files import Json
from graft.server.itemized.protocol import BY_TYPE, FAIL_FAST, Fields, ItemizedRequest, or_string
from graft.server.openai.protocol import Objects, Strings


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class ImageBlock(Fields):
    unsupported: ClassVar = {"transformations": ({},)}

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]


class PlainTextSource(Fields):
    type: Literal["text"]
    data: str


class DocumentBlock(Fields):
    unsupported: ClassVar = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: PlainTextSource
    title: str = ""
    context: str = ""


class ToolReferenceBlock(Fields):
    type: Literal["tool_reference"]
    tool_name: str


ContentBlock = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock
_ContentBlocks = Annotated[list[Annotated[ContentBlock, BY_TYPE]], FAIL_FAST]


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ContentBlocks, or_string(_text_block)] = []
    is_error: bool = False


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(Fields):
    """Its signature is not checked. Redacted thinking has no text that a model could read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = Annotated[ContentBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock, BY_TYPE]
_Blocks = Annotated[list[_Block], FAIL_FAST]
_TextBlocks = Annotated[list[TextBlock], FAIL_FAST]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_string(_text_block)]


class Tool(Fields):
    """The model sees every tool from the start, even one with defer_loading."""

    unsupported: ClassVar = {"allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Objects = []
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    unsupported: ClassVar = {"task_budget": ()}

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


# Claude Code sends this edit, which keeps everything.
_KEEP_THINKING = [
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    for keep in ("all", {"type": "all"})
]


class CountTokensRequest(ItemizedRequest):
    unsupported: ClassVar = {
        "context_management": ({}, {"edits": []}, *_KEEP_THINKING),
        "mcp_servers": ([],),
        **dict.fromkeys(("compaction", "container", "fallbacks", "resumption", "thread"), ()),
    }
    own_names: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
    }

    messages: Annotated[list[Message], FAIL_FAST]
    system: Annotated[_TextBlocks, or_string(_text_block)] = []
    tools: Annotated[list[Tool], FAIL_FAST] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    stop_sequences: Strings | None = None
    max_tokens: int | None = None


class MessagesRequest(CountTokensRequest):
    max_tokens: int
