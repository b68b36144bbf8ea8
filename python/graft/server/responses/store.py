"""Finished responses, kept in memory for later requests to continue or read."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from graft.errors import brief
from graft.server.errors import ApiError

MAX_RESPONSES = 10_000


@dataclass(frozen=True)
class StoredResponse:
    """Both are JSON, so their size is known. It does not depend on the responses before it."""

    body: bytes
    input_items: bytes  # the whole conversation before its output

    @property
    def num_bytes(self) -> int:
        return len(self.body) + len(self.input_items)


class ResponseStore:
    """Drops the least recently used responses to stay within its limits. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def put(self, response_id: str, response: StoredResponse) -> bool:
        """False if the response alone exceeds the limit."""
        if response.num_bytes > self.max_bytes:
            return False
        with self._lock:
            self._responses[response_id] = response
            self._num_bytes += response.num_bytes
            while self._num_bytes > self.max_bytes or len(self._responses) > MAX_RESPONSES:
                self._num_bytes -= self._responses.popitem(last=False)[1].num_bytes
        return True

    def get(self, response_id: str, param: str = "response_id") -> StoredResponse:
        """Raises a 404 that names the field `param`."""
        with self._lock:
            if response_id not in self._responses:
                raise not_stored("response", response_id, param)
            self._responses.move_to_end(response_id)
            return self._responses[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id not in self._responses:
                raise not_stored("response", response_id, "response_id")
            self._num_bytes -= self._responses.pop(response_id).num_bytes


def not_stored(what: str, name: str, param: str) -> ApiError:
    message = (
        f"The {what} {brief(name)} was not found. It was not stored by this server, or has been "
        "deleted or dropped (see --response-store-bytes). Send the whole conversation as input."
    )
    return ApiError(404, "NotFoundError", message, param)
