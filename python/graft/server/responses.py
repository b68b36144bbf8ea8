"""Runs an exchange for as long as its connection lives, and writes the reply."""

import asyncio
import json
import logging
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from graft.async_engine import AsyncEngine, Job
from graft.errors import EngineStoppedError
from graft.files import Json
from graft.generation import Choice
from graft.server.errors import ApiError, as_api_error
from graft.server.exchange import Exchange

logger = logging.getLogger(__name__)

# ASCII only: some clients split a stream at U+2028 and the other Unicode line breaks.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return _encode(content).encode()


class GenerationResponse(Response):
    """Submits only when it is being sent, so no path leaves a request running unwatched."""

    def __init__(self, engine: AsyncEngine, exchange: Exchange) -> None:
        super().__init__()
        self._engine = engine
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._engine.submit(self._exchange.generations, streamed=self._exchange.streamed)
        watcher = asyncio.create_task(_abort_on_disconnect(receive, job))
        try:
            if self._exchange.streamed:
                await self._stream(job, send)
            else:
                reply = await self._whole_reply(job)
                await reply(scope, receive, send)
        except EngineStoppedError:
            if not watcher.done():  # otherwise the client has left, and nobody is there to tell
                raise
        finally:
            watcher.cancel()
            job.abort()

    async def _whole_reply(self, job: Job) -> Response:
        while not job.exhausted:
            _raise_if_failed(await job.changes())

        def build() -> Response:
            return JsonResponse(self._exchange.reply())

        # Logprobs can run to megabytes, and other requests must not wait while they are written.
        params = self._exchange.generations[0].params
        is_small = params.logprobs is None and params.prompt_logprobs is None
        return build() if is_small else await asyncio.to_thread(build)

    async def _stream(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await self._send_chunks(job, send)
            closing = self._exchange.closing_chunks()
        except (ApiError, EngineStoppedError) as error:
            closing = [as_api_error(error).body()]
        await send({"type": "http.response.body", "body": _events(closing) + b"data: [DONE]\n\n"})

    async def _send_chunks(self, job: Job, send: Send) -> None:
        # A choice's first chunk may carry the prompt's logprobs, which come with another choice.
        held: list[Choice] = []
        while not job.exhausted:
            changed = await job.changes()
            _raise_if_failed(changed)
            chunks = []
            pending, held = dict.fromkeys(held + changed), []
            for choice in pending:
                if choice.generation.awaits_prompt_logprobs:
                    held.append(choice)
                else:
                    chunks += self._exchange.chunks(choice)
            await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join([f"data: {_encode(chunk)}\n\n" for chunk in chunks]).encode()


def _raise_if_failed(choices: Iterable[Choice]) -> None:
    for choice in choices:
        if choice.finish_reason == "error":
            logger.error("A request failed: %s", choice.generation.error)
            raise ApiError(500, "InternalServerError", choice.generation.error or "")
        if choice.finish_reason == "abort":
            raise EngineStoppedError("The server is shutting down. Send the request again later.")


async def _abort_on_disconnect(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abort()
