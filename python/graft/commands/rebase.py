"""`graft rebase`."""

import argparse
import os
import signal
import sys
from pathlib import Path

from graft.adapters.export import export_rebased_adapter
from graft.args.engine import EngineArgs

SUMMARY = "Write an adapter, moved into a checkpoint's channel scales, as a PEFT folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="The checkpoint that will serve it.")
    parser.add_argument("adapter", metavar="ADAPTER", help="A PEFT folder or a hub id.")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="A new folder.")
    flags = ("lora_base_model", "revision", "download_dir", "hf_token", "num_threads")
    EngineArgs.add_some_cli_args(parser, flags)


def run(args: argparse.Namespace) -> int:
    # Unwinding removes a folder that is half written.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    os.environ["GRAFT_DEVICE"] = "cpu"  # nothing is generated, and the files are the same anywhere
    output = Path(os.path.expanduser(args.output))
    note = export_rebased_adapter(EngineArgs.from_cli_args(args), args.adapter, output)
    print(f"Wrote {output}. {note}")
    return 0
