"""The server's routes on a model that a command loads for itself."""

import argparse
import contextlib
import dataclasses
import importlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from graft.args.engine import EngineArgs
from graft.chat.reply_format import check_tool_parser
from graft.runtime.async_engine import AsyncEngine
from graft.runtime.loading import load_model
from graft.server.args import ServerArgs
from graft.server.run import add_adapters

if TYPE_CHECKING:
    from graft.server.context import Context

# The server's flags that affect replies. Its network flags do not apply to a local server.
REPLY_FLAGS = (
    "lora_modules",
    "lora_dir",
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "trust_request_chat_template",
    "response_role",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "exclude_tools_when_tool_choice_none",
    "return_tokens_as_token_ids",
    "enable_prompt_tokens_details",
    "enable_force_include_usage",
    "max_log_len",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ServerArgs.add_some_cli_args(parser, REPLY_FLAGS)
    EngineArgs.add_cli_args(parser)


def given_flags(args: argparse.Namespace) -> list[str]:
    """The flags of add_arguments() that were given on the command line."""
    names = [*REPLY_FLAGS, *(field.name for field in dataclasses.fields(EngineArgs))]
    return [f"--{name.replace('_', '-')}" for name in names if getattr(args, name) is not None]


def load(args: argparse.Namespace) -> "Context":
    from graft.server.context import Context

    server_args = ServerArgs.from_cli_args(args)
    engine_args = EngineArgs.from_cli_args(args)
    model = load_model(engine_args, lambda: importlib.import_module("graft.server.app"))
    check_tool_parser(model, server_args.tool_call_parser)
    add_adapters(model, server_args)
    return Context(model, AsyncEngine(model), server_args)


@contextlib.contextmanager
def listening(context: "Context") -> Iterator[str]:
    """Serves from another thread, on a Unix socket that only this user can open. Gives its path."""
    import uvicorn

    from graft.server.app import create_app

    config = uvicorn.Config(
        create_app(context), ws="none", lifespan="off", log_config=None, access_log=False
    )
    server = uvicorn.Server(config)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        path = os.path.join(folder, "graft")
        listener.bind(path)
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield path
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
