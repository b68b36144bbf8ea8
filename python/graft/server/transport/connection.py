"""uvicorn's HTTP connection, plus a header size limit and timeouts for slow clients."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20
SENDING_SECONDS = 300.0  # for a client to send one whole request
READING_SECONDS = 300.0  # for a client to resume reading once the write buffer is full


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None from the end of a request's headers to the end of its body
    _sending_deadline: asyncio.TimerHandle | None = None
    _reading_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._sending_deadline = self._drop_after(SENDING_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._sending_deadline)
        _cancel(self._reading_deadline)
        # After a reset, uvicorn leaves this timer running, and it holds on to the connection.
        _cancel(self.timeout_keep_alive_task)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Any byte cancels uvicorn's keep-alive timeout, even one that does not start a request.
        self._sending_deadline = self._sending_deadline or self._drop_after(SENDING_SECONDS)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEAD_BYTES >> 20} MiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        _cancel(self._sending_deadline)
        self._head_bytes, self._sending_deadline = 0, None
        super().on_message_complete()
        if self.cycle.response_complete:  # the request was refused before all of it had arrived
            self._sending_deadline = self._drop_after(SENDING_SECONDS)

    def pause_writing(self) -> None:
        self._reading_deadline = self._drop_after(READING_SECONDS)
        super().pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._reading_deadline)
        super().resume_writing()

    def _drop_after(self, seconds: float) -> asyncio.TimerHandle:
        return self.loop.call_later(seconds, self.transport.abort)


def _cancel(deadline: asyncio.TimerHandle | None) -> None:
    if deadline:
        deadline.cancel()
