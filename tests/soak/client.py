"""An HTTP client that takes little CPU from the server, and hangs up when told to."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httptools

from graft.commands.bench.servers import HOST, BenchmarkError

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    path: str
    body: Json | None = None

    def plus(self, **fields: object) -> "Request":
        return Request(self.path, (self.body or {}) | fields)

    def encode(self) -> bytes:
        body = b"" if self.body is None else json.dumps(self.body).encode()
        head = f"{'POST' if body else 'GET'} {self.path} HTTP/1.1\r\nHost: {HOST}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        return head.encode() + body


@dataclass
class Choice:
    """The same for both routes, streamed or not."""

    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, piece: Json) -> None:
        message = piece.get("message") or piece.get("delta") or {}
        self.text += piece.get("text") or message.get("content") or ""
        scores = piece.get("logprobs") or {}
        self.logprobs += scores.get("token_logprobs", [])
        self.logprobs += [token["logprob"] for token in scores.get("content", [])]
        self.finish_reason = piece.get("finish_reason")


Answer = dict[int, Choice]


@dataclass
class _Reply:
    """httptools calls these methods."""

    on_first_bytes: Callable[[], None] = lambda: None
    on_piece: Callable[[bytes], None] = lambda _: None
    pieces: list[bytes] = field(default_factory=list)
    is_complete: bool = False

    def on_body(self, piece: bytes) -> None:
        if not self.pieces:
            self.on_first_bytes()
        self.pieces.append(piece)
        self.on_piece(piece)

    def on_message_complete(self) -> None:
        self.is_complete = True


class Client:
    """One request at a time, on a connection that is kept."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    async def call(self, request: Request, on_start: Callable[[], None] = lambda: None) -> bytes:
        reply = _Reply(on_start)
        status, body = await self._exchange(request.encode(), reply), b"".join(reply.pieces)
        if status != 200:
            raise BenchmarkError(f"{request} got status {status}: {body!r}")
        return body

    async def discard(self, request: bytes) -> int:
        """For an encoded request. Gives the size of the reply, which is not parsed."""
        reply = _Reply()
        status, ending = await self._exchange(request, reply), b"".join(reply.pieces[-2:])
        if status != 200 or b'{"error":{' in ending:
            raise BenchmarkError(f"a large request ended with status {status}: {ending[-500:]!r}")
        return sum(map(len, reply.pieces))

    async def watch(self, request: Request, on_piece: Callable[[bytes], None]) -> None:
        await self._exchange(request.encode(), _Reply(on_piece=on_piece))

    async def ask(self, request: Request, on_start: Callable[[], None] = lambda: None) -> Answer:
        body = await self.call(request, on_start)
        events = body.split(b"data: [DONE]")[0].split(b"\n\n")
        answer: Answer = {}
        for event in filter(None, events):
            reply = json.loads(event.removeprefix(b"data: "))
            if "error" in reply:
                raise BenchmarkError(f"{request} ended with {reply}")
            for piece in reply["choices"]:
                answer.setdefault(piece["index"], Choice()).add(piece)
        return answer

    async def hang_up(self, request: Request, after_seconds: float) -> None:
        await self._send(request.encode())
        await asyncio.sleep(after_seconds)
        self._close()

    async def _exchange(self, request: bytes, reply: _Reply) -> int:
        """Gives the status."""
        reader, parser = await self._send(request), httptools.HttpResponseParser(reply)
        while not reply.is_complete:
            if not (data := await reader.read(2**16)):
                raise BenchmarkError(f"the server hung up on {request[:500]!r}")
            parser.feed_data(data)
        return parser.get_status_code()

    async def _send(self, request: bytes) -> asyncio.StreamReader:
        self._streams = self._streams or await asyncio.open_connection(HOST, self._port)
        reader, writer = self._streams
        writer.write(request)
        return reader

    def _close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None
