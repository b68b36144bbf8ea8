"""Runs the application under uvicorn until a signal ends it."""

import gc
import logging
import signal
import socket

import uvicorn

from graft.async_engine import AsyncEngine
from graft.model import Model
from graft.server.app import create_app
from graft.server.args import ServerArgs
from graft.server.context import Context

logger = logging.getLogger(__name__)

# For replies that a client is too slow to read when the server ends.
_SHUTDOWN_GRACE_SECONDS = 2


class HttpServer(uvicorn.Server):
    def __init__(self, model: Model, args: ServerArgs) -> None:
        self._adapters = model.adapters
        self._engine = AsyncEngine(model.engine)
        config = uvicorn.Config(
            create_app(Context(model, self._engine, args)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=args.access_log,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._adapters.close()
        self._engine.close()  # otherwise uvicorn would wait for every generation to end
        await super().shutdown(sockets)


def run_http_server(model: Model, args: ServerArgs, listener: socket.socket, address: str) -> None:
    server = HttpServer(model, args)
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    # uvicorn raises the signal again once it has shut down. This makes that a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # What exists by now lives as long as the process, so collections need not walk it.
    gc.freeze()
    logger.info("Serving %r at %s", args.served_model_names[0], address)
    server.run([listener])
