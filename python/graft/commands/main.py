"""The `graft` command."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from graft._core import __version__
from graft.commands.parser import CommandParser
from graft.errors import GraftError, OptionError, brief

# Each subcommand's module, which is imported only when it is needed.
COMMANDS = {
    "as-vllm": "as_vllm.command",
    "bench": "bench.command",
    "chat": "chat.command",
    "check": "check.command",
    "compare": "compare.command",
    "rebase": "rebase",
    "run-batch": "run_batch.command",
    "serve": "serve",
}
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def main(argv: Sequence[str] | None = None) -> int:
    words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    is_users_program = words[0].replace("_", "-") == "as-vllm"
    try:
        args = parse_args(words)
        if not is_users_program:
            _set_up_process()
        status: int = _module(args.command).run(args)
        if not is_users_program:
            print(end="", flush=True)  # so that a failure to write shows here
    except GraftError as error:
        print(f"graft: error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("graft: error: out of memory. Use a smaller model or cache.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if is_users_program:
            raise
        return 128 + signal.SIGINT
    except OSError as error:  # such as a full disk, or a pipe that was closed
        if is_users_program:
            raise
        print(f"graft: error: {error}", file=sys.stderr)
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (or the exit would try to flush it again)
        return 1
    return status


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    name = argv[0].replace("_", "-") if argv else ""
    if name not in COMMANDS:
        name = _overview().parse_command(argv).command  # which prints help or an error
    return command_parser(name).parse_command(argv[1:])


def command_parser(name: str) -> CommandParser:
    module = _module(name)
    parser = CommandParser(f"graft {name}", description=module.SUMMARY, allow_abbrev=False)
    module.add_arguments(parser)
    parser.set_defaults(command=name)
    return parser


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"graft.commands.{COMMANDS[command]}")


def _overview() -> CommandParser:
    parser = CommandParser("graft", allow_abbrev=False)
    parser.add_argument("-v", "--version", action="version", version=__version__)
    listed = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        listed.add_parser(name, help=_module(name).SUMMARY)
    return parser


def _set_up_process() -> None:
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper() or "INFO"
    if level not in _LOG_LEVELS:
        raise OptionError(
            f"VLLM_LOGGING_LEVEL must be one of {', '.join(_LOG_LEVELS)}, not {brief(level)}."
        )
    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("graft").setLevel(level)
    # The engine's threads already occupy every core.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Looking for plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Exit at once until a command sets its own handlers: loading a model cannot be interrupted.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os._exit(128 + received))
