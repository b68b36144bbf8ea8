"""Encodes a reply's events as an OpenAI chat message, or as the deltas of one."""

from collections.abc import Callable, Iterable

from graft.base.files import Json
from graft.parsers import CallArguments, CallStart, Content, Event, Reasoning, Reply


def encode_message(events: Iterable[Event], new_call_id: Callable[[str, int], str]) -> Json:
    reply = Reply.of(events)
    message: Json = {"content": reply.content, "reasoning": reply.reasoning}
    if reply.tool_calls:
        message["tool_calls"] = [
            _call(new_call_id(call.name, index), call.name, call.arguments)
            for index, call in enumerate(reply.tool_calls)
        ]
    return message


def encode_delta(events: Iterable[Event], new_call_id: Callable[[str, int], str]) -> Json:
    delta: Json = {}
    calls: dict[int, Json] = {}
    for event in events:
        match event:
            case Content(piece):
                delta["content"] = delta.get("content", "") + piece
            case Reasoning(piece):
                delta["reasoning"] = delta.get("reasoning", "") + piece
            case CallStart(index, name):
                calls[index] = {"index": index} | _call(new_call_id(name, index), name, "")
            case CallArguments(index, piece):
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += piece
    return delta | {"tool_calls": list(calls.values())} if calls else delta


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
