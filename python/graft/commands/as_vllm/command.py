"""`graft as-vllm`."""

import argparse
import importlib.util
import itertools
import os
import runpy
import sys

from graft.commands.as_vllm import imports
from graft.errors import GraftError, OptionError, brief

SUMMARY = "Run an unchanged vLLM program, with graft answering its imports."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [its arguments]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="Run a module.")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="As they would follow `python`."
    )


def run(args: argparse.Namespace) -> int:
    if not args.words:
        raise OptionError("Name a script, or a module with -m. See `graft as-vllm --help`.")
    imports.install()
    sys.argv[:] = args.words
    try:
        if args.is_module:
            _run_module(args.words[0])
        else:
            _run_script(args.words[0])
    except GraftError as error:
        # The program's own author needs to see which of its lines failed.
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _run_script(path: str) -> None:
    if not os.path.exists(path):
        sys.exit(f"graft: error: there is no script {brief(path)}. For a module, add -m.")
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    runpy.run_path(path, run_name="__main__")


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    module = imports.in_graft(name)
    parts = module.split(".")
    # Check parents first, so that the program's own ImportError is not mistaken for this case.
    for parent in itertools.accumulate(parts, "{}.{}".format):
        if not all(parts) or importlib.util.find_spec(parent) is None:
            sys.exit(f"graft: error: there is no module {brief(name)} beside graft or in it.")
    runpy.run_module(module, run_name="__main__", alter_sys=True)
