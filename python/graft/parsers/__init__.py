"""Splits a model's reply into reasoning, content and tool calls, as its text arrives."""

from graft.parsers.events import (
    CallArguments,
    CallBroken,
    CallStart,
    Content,
    Event,
    Reasoning,
    Reply,
    ToolCall,
)
from graft.parsers.reasoning_formats import REASONING_FORMATS, ReasoningFormat
from graft.parsers.reply_parser import ReplyParser
from graft.parsers.tool_formats import REQUIRED_FORMAT, TOOL_FORMATS, ToolFormat, named_format

__all__ = [
    "REASONING_FORMATS",
    "REQUIRED_FORMAT",
    "TOOL_FORMATS",
    "CallArguments",
    "CallBroken",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "ReasoningFormat",
    "Reply",
    "ReplyParser",
    "ToolCall",
    "ToolFormat",
    "named_format",
]
