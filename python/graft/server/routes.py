"""The table of routes, and what happens to every request before its handler sees it."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from graft.errors import InvalidRequestError
from graft.generation import Generation
from graft.server.body import parse_body, read_body
from graft.server.protocol import ModelRequest
from graft.server.traffic import Traffic, Visit

_T = TypeVar("_T")
_Fields = TypeVar("_Fields", bound=pydantic.BaseModel)

# A body up to this size is parsed and tokenized in less time than a hand-off to a thread takes
# while the engine occupies every core.
_INLINE_BODY_BYTES = 4096
_INLINE_SEQUENCES = 16
# Larger bodies take turns on one thread. So they hold up no others, and the memory that their
# tokenizing and decoding takes does not add up.
_HUGE_BODY_BYTES = 2**20
_REQUESTS_PER_TURN = 64
_MAX_ID_CHARACTERS = 1024  # each chunk of a stream repeats the id


@dataclass(frozen=True)
class Call(Generic[_Fields]):
    """A POST whose body has been read."""

    fields: _Fields
    request_id: str
    _lane: "_Lane"
    _visit: Visit

    async def run(self, work: Callable[[], _T]) -> _T:
        """For work that grows with the request."""
        return await self._lane.run(work)

    def watch(self, generations: Sequence[Generation]) -> None:
        """Counts generations that are about to be submitted. Raises if there is no room."""
        self._visit.watch(generations)


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    summary: str
    schema: type[pydantic.BaseModel] | None
    serve: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(Request(scope, receive), send)


class Routes:
    def __init__(self, traffic: Traffic) -> None:
        self.operations: list[Operation] = []
        self._traffic = traffic
        self._huge_bodies = ThreadPoolExecutor(1, "graft-huge-body")
        self._turns = asyncio.Semaphore(_REQUESTS_PER_TURN)

    def get(
        self,
        path: str,
        summary: str,
        handler: Callable[[], Awaitable[Response]],
        method: str = "GET",
    ) -> None:
        """A route that reads no body, and is answered however busy the server is."""

        async def serve(request: Request, send: Send) -> None:
            response = await handler()
            await response(request.scope, request.receive, send)

        self.operations.append(Operation(method, path, summary, None, serve))

    def post(
        self,
        path: str,
        summary: str,
        schema: type[_Fields],
        handler: Callable[[Call[_Fields]], Awaitable[Response]],
    ) -> None:
        async def serve(request: Request, send: Send) -> None:
            async def send_in_turn(message: Message) -> None:
                await send(message)
                if message.get("more_body"):
                    await self._take_turn()

            with self._traffic.admit() as visit:
                await self._take_turn()
                fields, lane = await self._read(request, schema, visit)
                request_id = _request_id(request, fields)
                visit.identify(request_id, getattr(fields, "model", None))
                response = await handler(Call(fields, request_id, lane, visit))
                await response(request.scope, request.receive, send_in_turn)

        self.operations.append(Operation("POST", path, summary, schema, serve))

    def for_starlette(self) -> list[Route]:
        return [Route(one.path, one, methods=[one.method]) for one in self.operations]

    async def _take_turn(self) -> None:
        """Lets few requests work in one turn of the event loop. A probe waits several turns."""
        if self._traffic.num_requests > _REQUESTS_PER_TURN:
            async with self._turns:
                await asyncio.sleep(0)

    async def _read(
        self, request: Request, schema: type[_Fields], visit: Visit
    ) -> tuple[_Fields, "_Lane"]:
        body = await read_body(request, visit.hold_bytes)
        pool = self._huge_bodies if len(body) > _HUGE_BODY_BYTES else None
        lane = _Lane(len(body) <= _INLINE_BODY_BYTES, pool)
        fields = await lane.run(lambda: parse_body(body, schema))
        if isinstance(fields, ModelRequest) and fields.num_sequences() > _INLINE_SEQUENCES:
            lane = _Lane(False, pool)
        return fields, lane


@dataclass(frozen=True)
class _Lane:
    is_inline: bool
    pool: ThreadPoolExecutor | None  # None is the loop's own

    async def run(self, work: Callable[[], _T]) -> _T:
        if self.is_inline:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.pool, work)


def _request_id(request: Request, fields: pydantic.BaseModel) -> str:
    chosen = request.headers.get("x-request-id") or getattr(fields, "request_id", None)
    if chosen and len(chosen) > _MAX_ID_CHARACTERS:
        raise InvalidRequestError(
            f"request_id or X-Request-Id is over {_MAX_ID_CHARACTERS} characters. Shorten it.",
            "request_id",
        )
    return chosen or request.scope.get("request_id") or uuid.uuid4().hex
