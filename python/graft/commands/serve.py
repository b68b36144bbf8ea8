"""`graft serve`."""

import argparse

from graft.args.engine import EngineArgs
from graft.commands.parser import add_model_arguments
from graft.server.args import ServerArgs
from graft.server.run import serve

SUMMARY = "Serve a model and its adapters over the OpenAI API."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = "Flags that only tune vLLM's runtime are accepted too, and have no effect."
    add_model_arguments(parser)
    ServerArgs.add_cli_args(parser)
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    serve(EngineArgs.from_cli_args(args), ServerArgs.from_cli_args(args))
    return 0
