"""Runs the application under uvicorn until a signal ends it."""

import asyncio
import gc
import logging
import signal
import socket
import time
from types import FrameType

import uvicorn

from graft.errors import EngineStoppedError
from graft.runtime.async_engine import AsyncEngine
from graft.runtime.model import Model
from graft.server.app import create_app
from graft.server.args import ServerArgs
from graft.server.context import Context
from graft.server.metrics import Metrics
from graft.server.operations.stats_log import log_stats
from graft.server.page.routes import STATUS_PATH
from graft.server.transport.access import guarded
from graft.server.transport.connection import Connection

logger = logging.getLogger(__name__)

_ACCEPTS_PER_ITERATION = 128
# At shutdown, how long slow clients get to finish reading their replies.
_SHUTDOWN_GRACE_SECONDS = 2
_SIGNAL_POLL_SECONDS = 0.1
# After a rank fails, how long the server stays up to report the cause to requests and probes.
_FAILURE_NOTICE_SECONDS = 2


class HttpServer(uvicorn.Server):
    def __init__(self, model: Model, args: ServerArgs) -> None:
        self._context = Context(model, AsyncEngine(model), args)
        self._drain_deadline = 0.0
        self.failure: str | None = None
        metrics = Metrics(self._context)
        config = uvicorn.Config(
            guarded(create_app(self._context, metrics), args, metrics),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=args.access_log,
            timeout_keep_alive=args.keep_alive_seconds,
            ssl_certfile=args.ssl_certfile,
            ssl_keyfile=args.ssl_keyfile,
            ssl_ca_certs=args.ssl_ca_certs,
            ssl_cert_reqs=args.ssl_cert_reqs,
        )
        if args.ssl_ciphers:
            config.ssl_ciphers = args.ssl_ciphers
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Open requests may finish after a SIGTERM. SIGINT or a second signal ends them."""
        drains = sig == signal.SIGTERM and not self.should_exit
        self._drain_deadline = time.monotonic() + self._context.args.shutdown_timeout * drains
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        """Shuts down if a rank or the last replica has failed, since only a restart can recover."""
        model = self._context.model
        self._context.engine.replica_log.update()
        if model.world_size() > 1 and (failure := model.engine.failure()):
            self.failure = failure
            await asyncio.sleep(_FAILURE_NOTICE_SECONDS)
            return True
        return await super().on_tick(counter)

    async def main_loop(self) -> None:
        model = self._context.model
        if model.args.disable_log_stats:
            return await super().main_loop()
        logging_stats = asyncio.create_task(log_stats(model.engine))
        await super().main_loop()
        logging_stats.cancel()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvloop accepts one connection per socket per loop iteration, and iterations are long under
        # load. With one socket, a health probe would wait an iteration for each connection ahead of
        # it.
        copies = [one.dup() for one in sockets or [] for _ in range(_ACCEPTS_PER_ITERATION)]
        await super().startup(copies or None)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn stops listening, and then waits for as long as any request is open.
        closing = asyncio.create_task(super().shutdown(sockets))
        if self.server_state.tasks and time.monotonic() < self._drain_deadline:
            logger.info(
                "Waiting up to %g s for open requests. Another signal ends them now.",
                self._context.args.shutdown_timeout,
            )
        while not closing.done() and time.monotonic() < self._drain_deadline:
            await asyncio.wait([closing], timeout=_SIGNAL_POLL_SECONDS)
        self._context.model.adapters.close()
        self._context.engine.close()
        await asyncio.wait([closing], timeout=_SHUTDOWN_GRACE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([closing], timeout=_SHUTDOWN_GRACE_SECONDS)


def _set_up_access_log(args: ServerArgs) -> None:
    quiet = {path.strip() for path in args.disable_access_log_for_endpoints.split(",")}

    def is_wanted(record: logging.LogRecord) -> bool:
        match record.args:
            case (_client, _method, str(target), *_):
                path = target.partition("?")[0]
                return path not in quiet and not path.endswith(STATUS_PATH)  # polled each second
        return True

    access_log = logging.getLogger("uvicorn.access")
    access_log.setLevel(args.uvicorn_log_level.upper())
    access_log.addFilter(is_wanted)


def run_http_server(model: Model, args: ServerArgs, listener: socket.socket, address: str) -> None:
    server = HttpServer(model, args)
    _set_up_access_log(args)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # All objects so far live as long as the process, so the garbage collector can skip them.
    gc.freeze()
    logger.info("Serving %r at %s", args.served_model_names[0], address)
    server.run([listener])
    if server.failure:
        raise EngineStoppedError(server.failure)
