"""`graft check`."""

import argparse
import dataclasses
import json
import logging
import os
import sys
from pathlib import Path

from graft.args.engine import EngineArgs
from graft.base.files import read_json
from graft.checkpoint import layout
from graft.commands import serve
from graft.commands.screen import printable
from graft.server.args import ServerArgs

SUMMARY = "Tell what is wrong with a model and its adapters, before they are served."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve.add_arguments(parser)
    parser.epilog = "It takes every flag of `graft serve`. It exits 1 if it finds an error."
    parser.add_argument(
        "--static", action="store_true", help="Read only configs and headers; fetch no weights."
    )
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")


def run(args: argparse.Namespace) -> int:
    from graft.commands.check.examine import examine
    from graft.commands.check.summary import for_terminal

    engine_args, server_args = EngineArgs.from_cli_args(args), ServerArgs.from_cli_args(args)
    adapters = dict(server_args.lora_folder or ())
    adapters |= {module.name: module.path for module in server_args.lora_modules}
    if base := _base_of_adapter(Path(args.model).expanduser()):
        adapters[Path(args.model).resolve().name] = args.model
        engine_args.model = base
    if "VLLM_LOGGING_LEVEL" not in os.environ:  # the report already covers what would be logged
        logging.getLogger("graft").setLevel(logging.ERROR)
    report = examine(engine_args, adapters, args.static, _show_progress)
    _show_progress("")
    if args.json:
        print(json.dumps({"verdict": report.verdict} | dataclasses.asdict(report), indent=2))
    else:
        print(for_terminal(report))
    return int(report.verdict == "error")


def _base_of_adapter(folder: Path) -> str | None:
    """The base model that an adapter names. None if it names none, or `folder` holds a model."""
    if not (folder / layout.CONFIG).is_file() or any(folder.glob("model*.safetensors")):
        return None
    base = read_json(folder / layout.CONFIG).get("base_model_name_or_path")
    return base if isinstance(base, str) else None


def _show_progress(stage: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{printable(stage)[:70]}\r", end="", file=sys.stderr, flush=True)
