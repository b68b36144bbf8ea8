"""OpenAI chat messages, put into the form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.text.omissions import warn_once

_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
# Where each type of part keeps its image. "image" is transformers' spelling, the rest are vLLM's.
_IMAGE_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalize_message(given: object, where: str) -> Json:
    """A copy whose content is a string or a list of parts. `where` names it in errors."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise _invalid(f"{where} must be an object with a role, not {brief(given)}.")
    message = {key: value for key, value in given.items() if value is not None}
    # A turn that only calls a tool has no content. A user's turn without it is a mistake.
    content = message.setdefault("content", None if message["role"] == "user" else "")
    if isinstance(content, list | tuple):
        message["content"] = [
            _part(part, f"{where}.content[{i}]") for i, part in enumerate(content)
        ]
        _move_thinking(message)
    elif not isinstance(content, str):
        raise _invalid(
            f"{where}.content must be a string or a list of parts, not {brief(content)}."
        )
    # Templates test whether the key exists, so an empty tool_calls list is removed.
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


def _move_thinking(message: Json) -> None:
    """Moves an assistant's thinking parts to reasoning_content. For other roles they are text."""
    parts = message["content"]
    thoughts = [part["text"] for part in parts if part["type"] == "thinking"]
    if thoughts and message["role"] == "assistant":
        message.setdefault("reasoning_content", "\n".join(thoughts))
        message["content"] = [part for part in parts if part["type"] != "thinking"]
    elif thoughts:
        message["content"] = [part | {"type": "text"} if "text" in part else part for part in parts]


def developer_as_system(messages: list[Json]) -> list[Json]:
    """Merges developer and system messages into one leading system message, as vLLM does.

    Every template accepts a system message in that position.
    """
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    contents = [m["content"] for m in messages if m["role"] == "system"]
    is_in_place = len(contents) == 1 and messages[0]["role"] == "system"
    if is_in_place or any(map(count_images, contents)):  # images must keep their order
        return messages
    joined = {"role": "system", "content": "\n\n".join(filter(None, map(content_text, contents)))}
    return [joined, *(m for m in messages if m["role"] != "system")]


def content_text(content: str | list[Json]) -> str:
    """The text of normalized content. Parts are joined by line breaks, as in vLLM."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def count_images(content: str | list[Json]) -> int:
    return 0 if isinstance(content, str) else sum(part["type"] == "image" for part in content)


def image_sources(messages: object) -> dict[str, object]:
    """The URL or object of each image part, in order, by the part's name.

    Whatever else is wrong with the messages is left for normalize_message to report.
    """
    sources = {}
    for i, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for j, part in enumerate(content if isinstance(content, list | tuple) else ()):
            where = f"messages[{i}].content[{j}]"
            if isinstance(part, Mapping) and (kind := _kind(part, where)) in _IMAGE_KEYS:
                where += f".{_IMAGE_KEYS[kind][0]}"
                sources[where] = _image_source(part, kind, where)
    return sources


def _image_source(part: Mapping[str, Any], kind: str, where: str) -> object:
    keys = _IMAGE_KEYS[kind]
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None or (keys == ("image_url",) and not isinstance(source, str)):
        raise _invalid(f"{where} must hold an image's URL, not {brief(source)}.")
    return source.strip() if isinstance(source, str) else source


def _kind(part: Mapping[str, Any], where: str) -> str:
    """The part's type, inferred from its keys if it has no `type`."""
    known = _TEXT_KEYS.keys() | _IMAGE_KEYS.keys()
    kind = part.get("type") or next((key for key in part if key in known), next(iter(part), None))
    if not isinstance(kind, str) or kind not in known:
        raise _invalid(
            f"{where} has type {brief(kind)}, which is not supported. Send only text and images."
        )
    return kind


def _part(part: object, where: str) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise _invalid(f"{where} must be an object, not {brief(part)}.")
    kind = _kind(part, where)
    if kind in _IMAGE_KEYS:
        return {"type": "image"}
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise _invalid(f"{where}.{_TEXT_KEYS[kind]} must be a string, not {brief(text)}.")
    return {"type": "thinking" if kind == "thinking" else "text", "text": text}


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
        except (ValueError, RecursionError):
            # A truncated stream leaves invalid arguments, which clients resend on every later turn.
            warn_once("An earlier tool call's arguments are not valid JSON. The model sees none.")
            arguments = {}
    return {**call, "function": {**function, "arguments": arguments}}


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")
