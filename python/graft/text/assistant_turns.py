"""Puts an earlier assistant turn into the form that a template prints.

Templates disagree on a call's arguments (an object or JSON text), on the content beside a call
("" or None), and on where reasoning goes. Each form is tried on a test turn.
"""

import functools
import json
from collections.abc import Callable

from graft.base.files import Json
from graft.text.messages import content_text

_NAME, _THOUGHT = "graft_probe_call", "graft-probe-thought"
_CALL = {"id": "probe0000", "type": "function", "function": {"name": _NAME, "arguments": {}}}


class AssistantTurns:
    def __init__(self, render: Callable[[list[Json]], str]) -> None:
        """`render` applies the template to messages."""
        self._render = render

    def adapted(self, message: Json) -> Json:
        """`message` is normalized, and is not changed."""
        if "tool_calls" in message:
            if message["content"] and "thinking" in message and self._refuses_preambles:
                message = _with_content_as_thinking(message)
            message = self._call_form(message)
        if message.get("reasoning_content") and self._reads_only_thinking_parts:
            message = _with_thinking_part(message)
        return message

    @functools.cached_property
    def _call_form(self) -> Callable[[Json], Json]:
        forms: list[Callable[[Json], Json]] = [
            dict,
            _with_text_arguments,
            _with_text_arguments_and_no_content,
        ]
        turn = {"content": "", "tool_calls": [_CALL]}
        return next((form for form in forms if _NAME in self._printed(form(turn))), dict)

    @functools.cached_property
    def _refuses_preambles(self) -> bool:
        """gpt-oss writes reasoning, a few words and a call, which its template does not take."""
        turn = {"content": "", "thinking": _THOUGHT, "tool_calls": [_CALL]}
        return _THOUGHT in self._printed(turn) and not self._printed(turn | {"content": "text"})

    @functools.cached_property
    def _reads_only_thinking_parts(self) -> bool:
        turn = {"content": "text", "reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        if _THOUGHT in self._printed(turn):
            return False
        text = self._printed(_with_thinking_part(turn))
        return _THOUGHT in text and not any(f"{q}{_THOUGHT}{q}" in text for q in "'\"")

    def _printed(self, turn: Json) -> str:
        """Empty if the template fails."""
        try:
            return self._render([{"role": "user", "content": "text"}, {"role": "assistant"} | turn])
        except Exception:
            return ""


def _with_text_arguments(message: Json) -> Json:
    def converted(call: Json) -> Json:
        if not isinstance(function := call.get("function"), dict):
            return call
        text = json.dumps(function["arguments"], ensure_ascii=False)
        return {"type": "function"} | call | {"function": function | {"arguments": text}}

    return message | {"tool_calls": list(map(converted, message["tool_calls"]))}


def _with_text_arguments_and_no_content(message: Json) -> Json:
    return _with_text_arguments(message) | {"content": message["content"] or None}


def _with_content_as_thinking(message: Json) -> Json:
    texts = filter(None, (message["thinking"], content_text(message["content"])))
    return message | {"content": "", "thinking": "\n".join(map(str, texts))}


def _with_thinking_part(message: Json) -> Json:
    parts = message["content"] or []
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}]
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thought, *parts]}
