"""OpenAI chat messages, put into the form that chat templates expect."""

import json
from collections.abc import Mapping

from graft.errors import InvalidRequestError, brief
from graft.files import Json

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalize_message(given: object, where: str) -> Json:
    """A copy whose content is a string or a list of text parts. `where` names it in errors."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise _invalid(f"{where} must be an object with a role, not {brief(given)}.")
    message = {key: value for key, value in given.items() if value is not None}
    # A turn that only calls a tool has no content. A user's turn without it is a mistake.
    content = message.setdefault("content", None if message["role"] == "user" else "")
    if isinstance(content, list | tuple):
        message["content"] = [
            _text_part(part, f"{where}.content[{i}]") for i, part in enumerate(content)
        ]
    elif not isinstance(content, str):
        raise _invalid(
            f"{where}.content must be a string or a list of parts, not {brief(content)}."
        )
    # Templates test for the key, so an empty list must not leave it behind.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _invalid(f"{where}.tool_calls must be a list, not {brief(calls)}.")
        message["tool_calls"] = [
            _tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    # Each family's template reads earlier reasoning under a name of its own.
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning[0]
        message.setdefault("thinking", reasoning[0])
    return message


def content_text(content: str | list[Json]) -> str:
    """Normalized content as one string. Parts are joined by line breaks, as in vLLM."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _text_part(part: object, where: str) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise _invalid(f"{where} must be an object, not {brief(part)}.")
    kind = part.get("type", "text" if "text" in part else next(iter(part), None))
    if not isinstance(kind, str) or kind not in _TEXT_KEYS:
        raise _invalid(f"{where} has type {brief(kind)}, which is not supported. Send only text.")
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise _invalid(f"{where}.{_TEXT_KEYS[kind]} must be a string, not {brief(text)}.")
    return {"type": "text", "text": text}


def _tool_call(call: object, where: str) -> Json:
    """The wire format holds a call's arguments as JSON text; templates want the object."""
    if not isinstance(call, Mapping):
        raise _invalid(f"{where} must be an object, not {brief(call)}.")
    function = call.get("function")
    if not isinstance(function, Mapping):
        return dict(call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise _invalid(f"{where}.function.arguments is not valid JSON: {error}.") from error
    return {**call, "function": {**function, "arguments": arguments}}


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")
