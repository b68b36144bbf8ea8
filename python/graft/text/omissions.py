"""Finds the parts of a request that a chat template leaves out of the prompt.

The conversation is rendered once more with a numbered mark in the place of each part, because a
template may trim, quote or cut the real text.
"""

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graft.base.files import Json
from graft.errors import brief

logger = logging.getLogger(__name__)

_MARK = re.compile(r"graft_part_(\d+)_")


class _Marks:
    def __init__(self) -> None:
        self.parts: list[str] = []  # what each mark stands for

    def new(self, part: str) -> str:
        self.parts.append(part)
        return f"graft_part_{len(self.parts) - 1}_"

    def message(self, message: Json) -> Json:
        role, content, marked = message["role"], message["content"], dict(message)
        part = f"a message with the role {brief(role)}"
        if isinstance(content, list):
            marked["content"] = [
                one | {"text": self.new(part)} if one.get("text") else one for one in content
            ]
        elif content:
            marked["content"] = self.new(part)
        if "name" in message and role != "tool":
            marked["name"] = self.new("the names of speakers")
        if "tool_calls" in message:
            marked["tool_calls"] = [self.tool(one, "tool_calls") for one in message["tool_calls"]]
        return marked

    def tool(self, tool: object, part: str) -> object:
        if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
            return tool
        return {**tool, "function": {**tool["function"], "name": self.new(part)}}

    def document(self, document: object) -> object:
        if not isinstance(document, Mapping):
            return document
        mark = self.new("documents")
        return {key: mark if isinstance(value, str) else value for key, value in document.items()}


def warn_of_omissions(
    render: Callable[[list[Json], Json], str],
    messages: Sequence[Json],
    tools: Sequence[Any] | None,
    documents: Sequence[Any] | None,
) -> None:
    """`render` takes normalized messages, and the tools and documents as template variables."""
    marks = _Marks()
    conversation = [marks.message(message) for message in messages]
    variables = {
        "tools": tools and [marks.tool(tool, "tools") for tool in tools],
        "documents": documents and [marks.document(document) for document in documents],
    }
    try:
        text = render(conversation, variables)
    except Exception:  # the template depends on the real text, so the test is inconclusive
        return
    printed = set(_MARK.findall(text))
    for index, part in enumerate(marks.parts):
        if str(index) not in printed:
            warn_once(
                f"The chat template leaves {part} out of the prompt, so the model does not see "
                "that. Give --chat-template one that prints it, or put it into a user's message."
            )


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
