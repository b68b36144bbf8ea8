"""Starts the server: claims the port, loads the model and its adapters, then listens."""

import contextlib
import gc
import importlib
import resource

from graft.args.engine import EngineArgs
from graft.base import heap
from graft.chat.reply_format import check_tool_parser
from graft.runtime.loading import load_model
from graft.runtime.model import Model
from graft.server.args import ServerArgs
from graft.server.transport.listener import bound_socket, start_listening


def serve(engine_args: EngineArgs, args: ServerArgs) -> None:
    """Returns after SIGINT or SIGTERM."""
    args.log_unused()
    _allow_many_connections()
    # Bind first, so that a busy port fails at once. Listen last, so that probes are refused until
    # the server can answer them.
    with bound_socket(args) as listener:
        with heap.loading():
            model = load_model(
                engine_args, lambda: importlib.import_module("graft.server.http_server")
            )
            gc.freeze()  # otherwise the next collection would scan every imported object
        check_tool_parser(model, args.tool_call_parser)
        add_adapters(model, args)

        from graft.server.http_server import run_http_server

        run_http_server(model, args, listener, start_listening(listener, args))


def add_adapters(model: Model, args: ServerArgs) -> None:
    for module in args.lora_modules:
        model.adapters.load(module.name, module.path, module.base_model_name)
    if args.lora_folder:
        model.adapters.use_folder(args.lora_folder)


def _allow_many_connections() -> None:
    """Raises the open-file limit, which is usually 1,024, to the hard limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
