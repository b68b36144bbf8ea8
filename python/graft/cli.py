"""The `graft` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from graft import __version__
from graft.engine_args import EngineArgs
from graft.errors import GraftError, OptionError
from graft.server.args import ServerArgs
from graft.server.run import serve


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        _set_up_process()
        if args.command == "rebase":
            _rebase(args)
        else:
            serve(EngineArgs.from_cli_args(args), ServerArgs.from_cli_args(args))
    except GraftError as error:
        print(f"graft: error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("graft: error: out of memory. Use a smaller model or cache.", file=sys.stderr)
        return 1
    return 0


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    summary = "Serve a model and its adapters over the OpenAI API."
    parser = _Parser(prog="graft", allow_abbrev=False)
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    command = commands.add_parser(
        "serve",
        help=summary,
        description=summary,
        usage="%(prog)s MODEL [flags]",
        allow_abbrev=False,
    )
    command.add_argument("model_tag", nargs="?", metavar="MODEL", help="A folder or a hub id.")
    command.add_argument("--model", help="The same, as a flag.")
    ServerArgs.add_cli_args(command)
    EngineArgs.add_cli_args(command)
    summary = "Write an adapter, moved into a checkpoint's channel scales, as a PEFT folder."
    _add_rebase_args(
        commands.add_parser("rebase", help=summary, description=summary, allow_abbrev=False)
    )

    args, unknown = parser.parse_known_args([_with_dashes(word) for word in argv])
    command = commands.choices[args.command]
    if unknown:
        # Only flags are quoted: the value of one such as --api-key is a secret.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        command.error(f"not supported: {' '.join(flags or unknown)}")
    if args.command == "rebase":
        return args
    if args.model and args.model_tag and args.model != args.model_tag:
        command.error("the model is named twice, as MODEL and with --model")
    args.model = args.model or args.model_tag
    if not args.model:
        command.error("name a model, before any flag that takes a list")
    return args


def _add_rebase_args(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="The checkpoint that will serve it.")
    command.add_argument("adapter", metavar="ADAPTER", help="A PEFT folder or a hub id.")
    command.add_argument("-o", "--output", metavar="DIR", required=True, help="A new folder.")
    flags = ("lora_base_model", "revision", "download_dir", "hf_token", "num_threads")
    EngineArgs.add_some_cli_args(command, flags)


def _rebase(args: argparse.Namespace) -> None:
    from graft.adapters.export import export_moved_adapter

    # Unwinding removes a folder that is half written.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    output = Path(os.path.expanduser(args.output))
    note = export_moved_adapter(EngineArgs.from_cli_args(args), args.adapter, output)
    print(f"Wrote {output}. {note}")


def _with_dashes(word: str) -> str:
    """--max_loras is --max-loras."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _set_up_process() -> None:
    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("graft").setLevel(logging.INFO)
    # The engine's threads already occupy every core.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Until the server takes over there is nothing to save, and a load cannot be interrupted.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os._exit(128 + received))
