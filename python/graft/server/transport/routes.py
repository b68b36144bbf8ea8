"""The table of routes, and what happens to every request before its handler sees it."""

import asyncio
import dataclasses
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from graft.errors import InvalidRequestError
from graft.runtime.async_engine import is_small_request
from graft.runtime.generation import Generation
from graft.runtime.pooling import Pooling
from graft.server.transport.body import RequestBody, parse_body, parse_query, read_body
from graft.server.transport.dialect import Dialect
from graft.server.transport.request_tracker import OpenRequest, RequestTracker

_T = TypeVar("_T")
_Fields = TypeVar("_Fields", bound=RequestBody)

# Bodies above this size are prepared one at a time, on a thread of their own, so that they delay no
# small request and their memory use does not add up.
_HUGE_BODY_BYTES = 2**20
_REQUESTS_PER_ITERATION = 64
_MAX_ID_CHARACTERS = 1024  # each chunk of a stream repeats the id


@dataclass(frozen=True)
class ParsedRequest(Generic[_Fields]):
    """A POST whose body has been read."""

    fields: _Fields
    request_id: str
    _executor: "_Executor"
    _open: OpenRequest

    async def run(self, work: Callable[[], _T]) -> _T:
        """Runs work whose cost grows with the request: inline if it is small, else on a thread."""
        return await self._executor.run(work)

    def watch(self, generations: Sequence[Generation]) -> None:
        """Counts generations that are about to be submitted. Raises if there is no room."""
        self._open.watch(generations)

    def watch_pooling(self, pooling: Pooling) -> None:
        self._open.watch_pooling(pooling)

    def with_more_bytes(self, size: int) -> "ParsedRequest[_Fields]":
        """Counts stored data that the request draws on as part of its body."""
        self._open.hold_bytes(size)
        executor = dataclasses.replace(self._executor, num_bytes=self._executor.num_bytes + size)
        return dataclasses.replace(self, _executor=executor)


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    summary: str
    schema: type[RequestBody] | None
    serve: Callable[[Request, Send], Awaitable[None]]
    query: type[RequestBody] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(Request(scope, receive), send)


class Routes:
    def __init__(self, tracker: RequestTracker) -> None:
        self.operations: list[Operation] = []
        self.dialects: list[Dialect] = []  # besides the default
        self._tracker = tracker
        self._huge_bodies = ThreadPoolExecutor(1, "graft-huge-body")
        self._active = asyncio.Semaphore(_REQUESTS_PER_ITERATION)

    def get(
        self,
        path: str,
        summary: str,
        handler: Callable[[], Awaitable[Response]],
        method: str = "GET",
    ) -> None:
        """A route that reads no body, and is answered however busy the server is."""
        self._add_bodiless(method, path, summary, handler)

    def get_one(
        self,
        path: str,
        summary: str,
        handler: Callable[[str], Awaitable[Response]],
        method: str = "GET",
    ) -> None:
        """As get(), for a path with one parameter: `{name}`, or `{name:path}` to allow slashes."""
        self._add_bodiless(method, path, summary, handler)

    def query(
        self,
        path: str,
        summary: str,
        query: type[_Fields],
        handler: Callable[[_Fields], Awaitable[Response]],
        method: str = "GET",
    ) -> None:
        """As get(), for a route that takes a query string."""
        self._add_bodiless(method, path, summary, handler, query)

    def query_one(
        self,
        path: str,
        summary: str,
        query: type[_Fields],
        handler: Callable[[str, _Fields], Awaitable[Response]],
    ) -> None:
        """As get_one(), for a route that also takes a query string."""
        self._add_bodiless("GET", path, summary, handler, query)

    def post(
        self,
        path: str,
        summary: str,
        schema: type[_Fields],
        handler: Callable[[ParsedRequest[_Fields]], Awaitable[Response]],
    ) -> None:
        async def serve(request: Request, send: Send) -> None:
            async def send_and_yield(message: Message) -> None:
                await send(message)
                if message.get("more_body"):
                    await self._yield_to_loop()

            with self._tracker.admit() as opened:
                await self._yield_to_loop()
                fields, executor = await self._read(request, schema, opened)
                request_id = _request_id(request, fields)
                opened.identify(request_id, getattr(fields, "model", None), request.headers)
                response = await handler(ParsedRequest(fields, request_id, executor, opened))
                await response(request.scope, request.receive, send_and_yield)

        self.operations.append(Operation("POST", path, summary, schema, serve))

    def for_starlette(self) -> list[Route]:
        return [Route(one.path, one, methods=[one.method]) for one in self.operations]

    def _add_bodiless(
        self,
        method: str,
        path: str,
        summary: str,
        handler: Callable[..., Awaitable[Response]],
        query: type[RequestBody] | None = None,
    ) -> None:
        """The handler gets the path's parameters, and then the parsed query if there is one."""

        async def serve(request: Request, send: Send) -> None:
            parsed = [parse_query(request, query)] if query else []
            response = await handler(*request.path_params.values(), *parsed)
            await response(request.scope, request.receive, send)

        self.operations.append(Operation(method, path, summary, None, serve, query))

    async def _yield_to_loop(self) -> None:
        """Limits how many requests run per event loop iteration.

        A health probe needs several iterations, so each must stay short.
        """
        if self._tracker.num_requests > _REQUESTS_PER_ITERATION:
            async with self._active:
                await asyncio.sleep(0)

    async def _read(
        self, request: Request, schema: type[_Fields], opened: OpenRequest
    ) -> tuple[_Fields, "_Executor"]:
        body = await read_body(request, opened.hold_bytes)
        executor = _Executor(self._huge_bodies, len(body))
        fields = await executor.run(lambda: parse_body(body, schema))
        return fields, dataclasses.replace(executor, num_sequences=fields.num_sequences())


@dataclass(frozen=True)
class _Executor:
    huge_bodies: ThreadPoolExecutor
    num_bytes: int
    num_sequences: int = 1

    async def run(self, work: Callable[[], _T]) -> _T:
        if is_small_request(self.num_bytes, self.num_sequences):
            return work()
        pool = self.huge_bodies if self.num_bytes > _HUGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(pool, work)


def _request_id(request: Request, fields: RequestBody) -> str:
    chosen = request.headers.get("x-request-id") or getattr(fields, "request_id", None)
    if chosen and len(chosen) > _MAX_ID_CHARACTERS:
        raise InvalidRequestError(
            f"request_id or X-Request-Id is over {_MAX_ID_CHARACTERS} characters. Shorten it.",
            "request_id",
        )
    return chosen or request.scope.get("request_id") or uuid.uuid4().hex
