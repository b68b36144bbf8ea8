"""A request's whole conversation: the stored items that it refers to, and its own."""

import functools
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, TypeAdapter

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.server.itemized.protocol import BY_TYPE
from graft.server.responses.protocol import (
    ContentPart,
    InputImage,
    InputItem,
    ItemReference,
    MessageItem,
    ResponsesRequest,
)
from graft.server.responses.store import ResponseStore, not_stored
from graft.server.transport.body import MAX_BODY_BYTES
from graft.server.transport.json_pieces import encode

_Items = list[Annotated[InputItem, BY_TYPE]]
_ITEMS = TypeAdapter(_Items)


class _Body(BaseModel):
    output: _Items


def output_item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds the response's id, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class History:
    """The constructor only looks up the stored responses. Reading them may take long."""

    def __init__(self, request: ResponsesRequest, store: ResponseStore) -> None:
        self._given = request.input
        previous = request.previous_response_id
        self._previous = store.get(previous, "previous_response_id") if previous else None
        references = [item.id for item in request.input if isinstance(item, ItemReference)]
        if len(set(references)) < len(references):
            raise InvalidRequestError("input refers to an item twice. Send each once.", "input")
        owners = dict.fromkeys(map(_response_id_of, references))
        self._referred = [store.get(owner, "input").body for owner in owners]
        self.num_stored_bytes = sum(map(len, self._referred))
        self.num_stored_bytes += self._previous.num_bytes if self._previous else 0
        if self.num_stored_bytes > MAX_BODY_BYTES:
            raise InvalidRequestError(
                f"The stored conversation is over {MAX_BODY_BYTES >> 20} MiB. Start a new one.",
                "previous_response_id" if previous else "input",
            )

    @functools.cached_property
    def items(self) -> dict[str, InputItem]:
        """In order, by the names that errors give them."""
        earlier: list[InputItem] = []
        if self._previous:
            earlier = _ITEMS.validate_json(self._previous.input_items)
            earlier += _Body.model_validate_json(self._previous.body).output
        items = {f"previous_response_id.{i}": item for i, item in enumerate(earlier)}
        outputs = (_Body.model_validate_json(body).output for body in self._referred)
        referred = {item.id: item for output in outputs for item in output}
        for index, item in enumerate(self._given):
            if isinstance(item, ItemReference) and item.id not in referred:
                raise not_stored("item", item.id, "input")
            items[f"input.{index}"] = referred[item.id] if isinstance(item, ItemReference) else item
        return items

    def encoded(self) -> bytes:
        """The items as GET input_items lists them."""
        return encode(map(_listed, self.items.values())).encode()


def page_of(items: list[Json], after: str | None, limit: int) -> Json:
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise InvalidRequestError(f"after is {brief(after)}, which is no item's id.", "after")
    # A client may have given several items one id. Going on from the last always advances.
    start = 0 if after is None else len(ids) - ids[::-1].index(after)
    page = items[start : start + limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
        "has_more": start + limit < len(items),
    }


def _listed(item: InputItem) -> Json:
    if item.type == "message":
        return _listed_message(item)
    if item.type == "function_call_output":
        return item.model_dump(exclude={"output"}) | {"output": _input_parts(item.output)}
    return item.model_dump()


def _listed_message(item: MessageItem) -> Json:
    parts = _input_parts(item.content)
    if item.role == "assistant":
        answer = {"type": "output_text", "annotations": []}
        parts = [part | answer if "text" in part else part for part in parts]
    return item.model_dump(exclude={"content"}) | {"content": parts}


def _input_parts(parts: Iterable[ContentPart]) -> list[Json]:
    return [
        part.model_dump()
        if isinstance(part, InputImage)
        else {"type": "input_text", "text": part.text}
        for part in parts
    ]
