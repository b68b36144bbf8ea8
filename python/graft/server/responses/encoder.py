"""Encodes a reply's items as a response, or as the events of one, and stores the response."""

import itertools
import time
import uuid
from collections.abc import Iterator

from graft.base.files import Json
from graft.chat.items import Item, ItemUpdate
from graft.errors import InvalidRequestError
from graft.runtime.generation import Choice, Delta
from graft.server.errors import ApiError
from graft.server.itemized.exchange import ItemizedExchange
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.exchange import model_fields
from graft.server.openai.protocol import ChatRequest
from graft.server.responses.history import History, output_item_id
from graft.server.responses.protocol import ResponsesRequest
from graft.server.responses.store import ResponseStore, StoredResponse
from graft.server.transport.json_pieces import encode

# The request's fields that a response repeats.
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "text", "tool_choice", "tools", "truncation"),
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
# About as many bytes of echoed fields take as long to write as one token of a reply.
_BYTES_PER_TOKEN = 100


class ResponsesExchange(ItemizedExchange):
    def __init__(
        self,
        request: ResponsesRequest,
        store: ResponseStore,
        history: History,
        bound: BoundRequest[ChatRequest],
    ) -> None:
        super().__init__(bound)
        # Whoever knows the id can read the response, so a client's request id is no part of it.
        self._id = f"resp_{uuid.uuid4().hex}"
        self._store = store
        self._input_items = history.encoded() if request.store and store.max_bytes else None
        self._sequence_numbers = itertools.count()
        self._frame: Json = request.model_dump(include=_ECHOED, by_alias=True) | {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            **model_fields(bound.target),
            "status": "in_progress",
            "output": [],
            "background": False,
            "store": self._input_items is not None,
            "temperature": self._generation.params.temperature,
            "top_p": self._generation.params.top_p,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }
        try:
            self._frame_size = len(encode(self._frame)) // _BYTES_PER_TOKEN
        except ValueError as error:
            message = "A schema holds a number beyond the range of a float. Use a smaller one."
            raise InvalidRequestError(message) from error

    def pending_size(self, choice: Choice) -> int:
        has_frame = self._last_event_time is None or choice.finish_reason
        return super().pending_size(choice) + (self._frame_size if has_frame else 0)

    def failure_chunks(self, error: ApiError) -> list[Json]:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        cause = {"code": code, "message": str(error)}
        failed = {"status": "failed", "error": cause, "output": self._output(), "store": False}
        return [
            *(self._opening() if self._last_event_time is None else ()),
            self._numbered({"type": "error", "param": error.param} | cause),
            self._event("failed", response=self._frame | failed),
        ]

    def _whole(self, last: Delta) -> Json:
        response = self._frame | {"output": self._output(), "usage": self._usage()}
        if last.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if self._input_items is not None:
            stored = StoredResponse(encode(response).encode(), self._input_items)
            response["store"] = self._store.put(self._id, stored)
        return response

    def _opening(self) -> list[Json]:
        return [self._event("created", response=self._frame), self._heartbeat()]

    def _events(self, update: ItemUpdate) -> Iterator[Json]:
        item, name = update.item, _TEXT_EVENTS[update.item.kind]
        has_part = item.kind != "call"
        place: Json = {"item_id": self._item_id(item), "output_index": item.index}
        place |= {"content_index": 0} if has_part else {}
        logprobs: Json = {"logprobs": []} if item.kind == "text" else {}
        if update.stage == "start":
            empty = self._item(item) | {"status": "in_progress"}
            empty |= {"content": []} if has_part else {}
            yield self._event("output_item.added", output_index=item.index, item=empty)
            if has_part:
                yield self._event("content_part.added", **place, part=_part(item))
        elif update.stage == "delta":
            yield self._event(f"{name}.delta", **place, delta=item.text, **logprobs)
        else:
            whole = {"text": item.text} if has_part else {"name": item.name, "arguments": item.text}
            yield self._event(f"{name}.done", **place, **whole, **logprobs)
            if has_part:
                yield self._event("content_part.done", **place, part=_part(item))
            yield self._event("output_item.done", output_index=item.index, item=self._item(item))

    def _heartbeat(self) -> Json:
        return self._event("in_progress", response=self._frame)

    def _closing(self, last: Delta) -> list[Json]:
        response = self._whole(last)
        return [self._event(response["status"], response=response)]

    def _event(self, name: str, /, **fields: object) -> Json:
        return self._numbered({"type": f"response.{name}", **fields})

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._sequence_numbers)}

    def _output(self) -> list[Json]:
        return list(map(self._item, self._reader.items))

    def _item_id(self, item: Item) -> str:
        return output_item_id(_ID_PREFIXES[item.kind], self._id, item.index)

    def _item(self, item: Item) -> Json:
        common = {"id": self._item_id(item), "status": "incomplete" if item.is_cut else "completed"}
        if item.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": [_part(item)]}
        if item.kind == "text":
            return {"type": "message", **common, "role": "assistant", "content": [_part(item)]}
        call = {"call_id": item.call_id, "name": item.name, "arguments": item.text}
        return {"type": "function_call", **common, **call}

    def _usage(self) -> Json:
        generation, num_output = self._generation, self._choice.num_tokens
        num_input = len(generation.prompt.token_ids)
        # Parsers read text, so the reasoning is tokenized again.
        thoughts = (item.text for item in self._reader.items if item.kind == "reasoning")
        num_reasoning = sum(len(generation.model.tokenizer.encode(t, False)) for t in thoughts)
        cached = {"cached_tokens": generation.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": num_input,
            "input_tokens_details": cached,
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": min(num_reasoning, num_output)},
            "total_tokens": num_input + num_output,
        }


def _part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": []}
