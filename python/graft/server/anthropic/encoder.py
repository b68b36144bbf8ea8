"""Encodes a reply's items as a message of content blocks, or as the events of one."""

import hashlib
import json
import math
from collections.abc import Iterator

from graft.base.files import Json
from graft.chat.items import Item, ItemUpdate
from graft.runtime.generation import Delta
from graft.server.anthropic.errors import AnthropicDialect
from graft.server.errors import ApiError
from graft.server.itemized.exchange import ItemizedExchange
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.exchange import model_fields
from graft.server.openai.protocol import ChatRequest

# The type of each kind of item's delta, and the key of its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesExchange(ItemizedExchange):
    def __init__(self, bound: BoundRequest[ChatRequest]) -> None:
        super().__init__(bound)
        self._frame: Json = {
            "id": f"msg_{bound.id}",
            "type": "message",
            "role": "assistant",
            **model_fields(bound.target),
        }

    def failure_chunks(self, error: ApiError) -> list[Json]:
        return [AnthropicDialect().error_body(error)]

    def _whole(self, last: Delta) -> Json:
        content = list(map(_block, self._reader.items))
        usage = self._usage(self._choice.num_tokens)
        return self._frame | {"content": content, **self._ending(last), "usage": usage}

    def _opening(self) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._frame | empty | {"usage": self._usage(0)}
        return [{"type": "message_start", "message": message}]

    def _events(self, update: ItemUpdate) -> Iterator[Json]:
        item = update.item

        def event(kind: str, **fields: Json) -> Json:
            return {"type": f"content_block_{kind}", "index": item.index, **fields}

        if update.stage == "start":
            yield event("start", content_block=_block(item))
        elif update.stage == "delta":
            kind, key = _DELTAS[item.kind]
            yield event("delta", delta={"type": kind, key: item.text})
        else:
            if item.kind == "reasoning":
                signature = _signature(item.text)
                yield event("delta", delta={"type": "signature_delta", "signature": signature})
            yield event("stop")

    def _heartbeat(self) -> Json:
        return {"type": "ping"}

    def _closing(self, last: Delta) -> list[Json]:
        usage = self._usage(self._choice.num_tokens)
        ending = {"type": "message_delta", "delta": self._ending(last), "usage": usage}
        return [ending, {"type": "message_stop"}]

    def _ending(self, last: Delta) -> Json:
        reason, sequence = "end_turn", None
        if last.finish_reason == "length":
            is_at_limit = self._choice.num_tokens == self._generation.params.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif any(item.kind == "call" for item in self._reader.items):
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, num_output_tokens: int) -> Json:
        """The three counts of input add up to the prompt's length."""
        num_cached = self._generation.num_cached_tokens
        return {
            "input_tokens": len(self._generation.prompt.token_ids) - num_cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": num_cached,
            "output_tokens": num_output_tokens,
        }


def _block(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": item.text, "signature": _signature(item.text)}
    if item.kind == "text":
        return {"type": "text", "text": item.text}
    arguments = json.loads(item.text or "{}", parse_float=_number, parse_int=_number)
    return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": arguments}


def _signature(text: str) -> str:
    """Clients send back only the thinking that has one. It proves nothing."""
    return text and hashlib.sha256(text.encode()).hexdigest()


def _number(text: str) -> int | float | str:
    """A number beyond a float's range could not be written again, so it stays text."""
    if not math.isfinite(value := float(text)):
        return text
    return int(text) if text.lstrip("-").isdigit() else value
