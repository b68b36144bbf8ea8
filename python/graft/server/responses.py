"""Runs an exchange for as long as its connection lives, and writes the reply."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from graft.adapters.residency import Lease
from graft.async_engine import Job
from graft.errors import EngineStoppedError
from graft.files import Json
from graft.generation import Choice, Generation
from graft.server.context import Context, Target
from graft.server.errors import ApiError, as_api_error
from graft.server.exchange import Exchange

logger = logging.getLogger(__name__)


class AnyExchange(Protocol):
    """One request and its reply. The constructor raises whatever is wrong with the request."""

    @property
    def generations(self) -> Sequence[Generation]: ...

    def reply(self) -> Json:
        """Once every generation has finished."""


# ASCII only: some clients split a stream at U+2028 and the other Unicode line breaks.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_INLINE_TOKENS = 1024
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return _encode(content).encode()


class ModelResponse(Response):
    """Leases and submits only while it is being sent, so no path leaves either behind."""

    def __init__(
        self,
        context: Context,
        name: str | None,
        prepare: Callable[[Target], Awaitable[AnyExchange]],
    ) -> None:
        super().__init__()
        self._context = context
        self._name = name
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lease = await self._context.lease(self._name)
        release = lease.release if lease else lambda: None
        departure = asyncio.create_task(_client_has_left(receive))
        try:
            target = self._context.base()
            if lease and self._name:
                if not await _is_ready_first(lease, departure):
                    return
                target = self._context.target(self._name, lease)
            exchange = await self._prepare(target)
            streamed = exchange if isinstance(exchange, Exchange) and exchange.streamed else None
            job = self._context.engine.submit(
                exchange.generations, release, streamed=bool(streamed)
            )
            departure.add_done_callback(lambda _: job.abort())  # so also when it is cancelled
            if streamed:
                await _stream(streamed, job, send)
            else:
                reply = await _whole_reply(exchange, job)
                await reply(scope, receive, send)
        except EngineStoppedError:
            if not departure.done():  # otherwise nobody is there to tell
                raise
        finally:
            departure.cancel()
            release()


async def _whole_reply(exchange: AnyExchange, job: Job) -> Response:
    while not job.exhausted:
        _raise_if_failed(await job.changes())

    def build() -> Response:
        return JsonResponse(exchange.reply())

    # Logprobs can run to megabytes, and other requests must not wait while they are written.
    each_params = [generation.params for generation in exchange.generations]
    is_small = all(not p.wants_logprobs and p.prompt_logprobs is None for p in each_params)
    # So can the tokens of a text, and reading calls from a long reply takes time.
    is_small = is_small and 0 < sum(map(_num_tokens, exchange.generations)) < _INLINE_TOKENS
    return build() if is_small else await asyncio.to_thread(build)


def _num_tokens(generation: Generation) -> int:
    return sum(choice.num_tokens or 1 for choice in generation.choices)


async def _stream(exchange: Exchange, job: Job, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await _send_chunks(exchange, job, send)
        closing = exchange.closing_chunks()
    except (ApiError, EngineStoppedError) as error:
        closing = [as_api_error(error).body()]
    await send({"type": "http.response.body", "body": _events(closing) + b"data: [DONE]\n\n"})


async def _send_chunks(exchange: Exchange, job: Job, send: Send) -> None:
    # A choice's first chunk may carry the prompt's logprobs, which come with another choice.
    held: list[Choice] = []
    while not job.exhausted:
        changed = await job.changes()
        _raise_if_failed(changed)
        # All is taken before the next wait, in which a choice could change again.
        chunks, long_news = [], []
        pending, held = dict.fromkeys(held + changed), []
        for choice in pending:
            if choice.generation.awaits_prompt_logprobs:
                held.append(choice)
            elif exchange.has_long_news(choice):
                long_news.append(exchange.take_chunks(choice))
            else:
                chunks += exchange.take_chunks(choice)()
        await _send_events(_events(chunks), send)
        for write in long_news:
            await _send_events(await _in_thread(write), send)


async def _in_thread(write: Callable[[], list[Json]]) -> bytes:
    return await asyncio.to_thread(lambda: _events(write()))


async def _send_events(events: bytes, send: Send) -> None:
    await send({"type": "http.response.body", "body": events, "more_body": True})


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join([f"data: {_encode(chunk)}\n\n" for chunk in chunks]).encode()


def _raise_if_failed(choices: Iterable[Choice]) -> None:
    for choice in choices:
        if choice.finish_reason == "error":
            if param := choice.generation.error_param:
                raise ApiError(400, "BadRequestError", choice.generation.error or "", param)
            logger.error("A request failed: %s", choice.generation.error)
            raise ApiError(500, "InternalServerError", choice.generation.error or "")
        if choice.finish_reason == "abort":
            raise EngineStoppedError("The server is shutting down. Send the request again later.")


async def _is_ready_first(lease: Lease, departure: "asyncio.Task[None]") -> bool:
    if not lease.ready.done():
        ready = asyncio.wrap_future(lease.ready)
        await asyncio.wait([ready, departure], return_when=asyncio.FIRST_COMPLETED)
        if not ready.cancel():
            ready.exception()  # the lease raises it; this tells asyncio that it was seen
    return lease.ready.done()


async def _client_has_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
