"""Starts the server: claims the port, loads the model and its adapters, then listens."""

import contextlib
import errno
import importlib
import socket
from collections.abc import Iterator

from graft.engine_args import EngineArgs
from graft.errors import OptionError
from graft.model import Model, load_model
from graft.server.args import ServerArgs

_BACKLOG = 2048


def serve(engine_args: EngineArgs, args: ServerArgs) -> None:
    """Returns after SIGINT or SIGTERM."""
    # Bound first, so that a busy port fails at once; listening last, so that probes are refused
    # until there is an answer for them.
    with _bind(args) as listener:
        model = load_model(engine_args, lambda: importlib.import_module("graft.server.http"))
        add_adapters(model, args)
        with _explained(args):
            listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

        from graft.server.http import run_http_server

        run_http_server(model, args, listener, address)


def add_adapters(model: Model, args: ServerArgs) -> None:
    for module in args.lora_modules:
        model.adapters.load(module.name, module.path, module.base_model_name)
    if args.lora_folder:
        model.adapters.use_folder(args.lora_folder)


def _bind(args: ServerArgs) -> socket.socket:
    host = (args.host or "0.0.0.0").strip("[]")
    with _explained(args):
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, args.port))
    return listener


@contextlib.contextmanager
def _explained(args: ServerArgs) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        is_busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        remedy = "Stop what uses it, or choose another --port" if is_busy else "Check --host"
        raise OptionError(
            f"Cannot listen on port {args.port} of {args.host or 'every interface'}: {error}. "
            f"{remedy}."
        ) from error
