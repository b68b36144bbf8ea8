"""Runs an exchange for as long as its connection lives, and writes the reply."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from graft.adapters.residency import Lease
from graft.base.files import Json
from graft.errors import EnginePausedError, EngineStoppedError
from graft.runtime.async_engine import Job
from graft.runtime.generation import Choice
from graft.runtime.pooling import Pooling
from graft.server.context import Context, Target
from graft.server.errors import ApiError, as_api_error
from graft.server.transport.exchange import Exchange, StreamableExchange
from graft.server.transport.json_pieces import encode, pieces

logger = logging.getLogger(__name__)


# Up to this many tokens and logprobs take less time to write than to hand to a thread.
_INLINE_SIZE = 1024
# Larger replies take turns on one thread, a batch at a time. More threads would only compete with
# the event loop for the GIL.
_writer = ThreadPoolExecutor(1, "graft-reply")
_BATCH_BYTES = 2**18
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return encode(content).encode()


class ModelResponse(Response):
    """The response of a route that runs the model.

    The adapter is leased and the generations are submitted inside __call__, so every exit path
    releases the lease and aborts unfinished work.
    """

    def __init__(
        self,
        context: Context,
        name: str | None,
        prepare: Callable[[Target], Awaitable[Exchange]],
    ) -> None:
        super().__init__()
        self._context = context
        self._name = name
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lease = await self._context.lease(self._name)
        release = lease.release if lease else lambda: None
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            target = self._context.base()
            if lease and self._name:
                if not await _is_ready_first(lease, disconnect):
                    return
                target = self._context.target(self._name, lease)
            exchange = await self._prepare(target)
            client = _Client(send, disconnect, target.model.adapter_version)
            if exchange.pooling:
                await self._context.engine.pool(exchange.pooling, disconnect)
                release()
                _raise_unless_pooled(exchange.pooling)
                return await _send_reply(exchange, client)
            streamed = None
            if isinstance(exchange, StreamableExchange) and exchange.streamed:
                streamed = exchange
            job = self._context.engine.submit(
                exchange.generations, release, streamed=bool(streamed)
            )
            # Also runs when `finally` cancels the task.
            disconnect.add_done_callback(lambda _: job.abort())
            if streamed:
                await _stream(streamed, job, client)
            else:
                await _send_whole(exchange, job, client)
        except EngineStoppedError:
            if not disconnect.done():  # a disconnected client needs no error
                raise
        finally:
            disconnect.cancel()
            release()


@dataclass(frozen=True)
class _Client:
    send: Send
    disconnect: "asyncio.Task[None]"
    adapter_version: str | None

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if self.adapter_version:
            headers = [*headers, (b"x-adapter-version", self.adapter_version.encode())]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes, *, is_last: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def write_all(self, texts: Iterator[str | bytes]) -> None:
        """Consumes `texts` only as fast as the client reads, and stops on disconnect."""
        while not self.disconnect.done() and (batch := await _next_batch(texts)):
            await self.write(batch)


async def _next_batch(texts: Iterator[str | bytes]) -> bytes:
    """Joins the next texts on the writer thread. Only the last batch is under _BATCH_BYTES."""

    def gather() -> bytes:
        batch, size = [], 0
        for text in texts:
            batch.append(text.encode() if isinstance(text, str) else text)
            if (size := size + len(text)) >= _BATCH_BYTES:
                break
        return b"".join(batch)

    return await asyncio.get_running_loop().run_in_executor(_writer, gather)


async def _send_whole(exchange: Exchange, job: Job, client: _Client) -> None:
    while not job.exhausted:
        _raise_if_failed(exchange, await job.changes())
    await _send_reply(exchange, client)


async def _send_reply(exchange: Exchange, client: _Client) -> None:
    if binary := exchange.binary_reply():
        own = [(name.encode(), value.encode()) for name, value in binary.headers.items()]
        await client.start([(b"content-type", b"application/octet-stream"), *own])
        await client.write_all(binary.body)
        return await client.write(b"", is_last=True)

    def write() -> Iterator[str]:
        yield from pieces(exchange.reply())

    if exchange.reply_size() <= _INLINE_SIZE:
        body = exchange.reply_text().encode()
    else:
        body = await _next_batch(texts := write())
        if len(body) >= _BATCH_BYTES:
            await client.start(_JSON_HEADERS)
            await client.write(body)
            await client.write_all(texts)
            return await client.write(b"", is_last=True)
    await client.start([(b"content-length", b"%d" % len(body)), *_JSON_HEADERS])
    await client.write(body, is_last=True)


async def _stream(exchange: StreamableExchange, job: Job, client: _Client) -> None:
    await client.start(_STREAM_HEADERS)
    try:
        await _send_chunks(exchange, job, client)
        closing = exchange.closing_chunks()
    except (ApiError, EnginePausedError, EngineStoppedError) as error:
        closing = exchange.failure_chunks(as_api_error(error))
    end = b"" if exchange.names_events else b"data: [DONE]\n\n"
    await client.write(_events(exchange, closing) + end, is_last=True)


async def _send_chunks(exchange: StreamableExchange, job: Job, client: _Client) -> None:
    # A choice's first chunk may include the prompt logprobs, which arrive with choice 0. Other
    # choices are held until then.
    held: list[Choice] = []
    while not job.exhausted:
        changed = await job.changes()
        _raise_if_failed(exchange, changed)
        pending = dict.fromkeys(held + changed)
        held = [choice for choice in pending if choice.generation.awaits_prompt_logprobs]
        ready = [choice for choice in pending if not choice.generation.awaits_prompt_logprobs]
        size = sum(map(exchange.pending_size, ready))
        # Take every delta before the next await, during which a choice could change again.
        writers = list(map(exchange.take_chunks, ready))
        chunks = (chunk for write in writers for chunk in write())
        if size <= _INLINE_SIZE:
            await client.write(_events(exchange, chunks))
        else:
            await client.write_all(_event_pieces(exchange, chunks))


def _event_head(exchange: StreamableExchange, chunk: Json) -> str:
    return f"event: {chunk['type']}\ndata: " if exchange.names_events else "data: "


def _events(exchange: StreamableExchange, chunks: Iterable[Json]) -> bytes:
    return "".join([f"{_event_head(exchange, one)}{encode(one)}\n\n" for one in chunks]).encode()


def _event_pieces(exchange: StreamableExchange, chunks: Iterable[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield _event_head(exchange, chunk)
        yield from pieces(chunk)
        yield "\n\n"


def _raise_if_failed(exchange: Exchange, choices: Iterable[Choice]) -> None:
    for choice in choices:
        if choice.finish_reason == "error":
            if param := choice.generation.error_param:
                raise ApiError(400, "BadRequestError", choice.generation.error or "", param)
            raise _failure(choice.generation.error)
        if choice.finish_reason == "abort":
            is_paused = choice.generation.is_cut_by_pause
            if not (is_paused and exchange.reports_aborts):
                raise _aborted(by_pause=is_paused)


def _raise_unless_pooled(pooling: Pooling) -> None:
    if pooling.finish_reason == "error":
        raise _failure(pooling.error)
    if pooling.finish_reason == "abort":
        raise _aborted(by_pause=pooling.is_cut_by_pause)


def _failure(cause: str | None) -> ApiError:
    logger.error("A request failed: %s", cause)
    return ApiError(500, "InternalServerError", cause or "")


def _aborted(*, by_pause: bool) -> Exception:
    if by_pause:
        return EnginePausedError("A pause aborted the request. Send it again once that ends.")
    return EngineStoppedError("The server is shutting down. Send the request again later.")


async def _is_ready_first(lease: Lease, disconnect: "asyncio.Task[None]") -> bool:
    if not lease.ready.done():
        ready = asyncio.wrap_future(lease.ready)
        await asyncio.wait([ready, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not ready.cancel():
            ready.exception()  # marks the exception as retrieved; lease.adapter() raises it later
    return lease.ready.done()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
