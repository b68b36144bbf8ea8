"""`graft chat`."""

import argparse
import contextlib
import io
import os
import signal
import sys

from graft.commands import local_server
from graft.commands.screen import printable
from graft.errors import OptionError

SUMMARY = "Chat in the terminal, with a running server or with a model that it loads."

_DEFAULT_URL = "http://localhost:8000/v1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL | --url URL] [flags]"
    parser.conflict_handler = "resolve"  # -q is --quick here, as in vLLM's chat
    local_server.add_arguments(parser)
    group = parser.add_argument_group("chat")
    group.add_argument("model", nargs="?", metavar="MODEL", help="A folder or a hub id to load.")
    group.add_argument("--url", help=f"The server, if no MODEL is named. Default: {_DEFAULT_URL}.")
    group.add_argument("--api-key", dest="key", help="The server's key. Default: OPENAI_API_KEY.")
    group.add_argument("--model-name", metavar="NAME", help="The adapter to start with.")
    group.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
    group.add_argument("-q", "--quick", metavar="MESSAGE", help="Answer one message, and leave.")
    group.add_argument(
        "--temperature", type=float, metavar="X", help="Sampling temperature. Default: the model's."
    )
    group.add_argument("--max-tokens", type=int, metavar="N", help="Most tokens in an answer.")


def run(args: argparse.Namespace) -> int:
    from graft.commands.chat.client import ChatClient, ServerError
    from graft.commands.chat.session import ChatSession

    _check_source(args)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    sampling = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    with contextlib.ExitStack() as stack:
        try:
            if args.model:
                socket = stack.enter_context(local_server.listening(local_server.load(args)))
                client = ChatClient("http://graft", socket=socket)
            else:
                key = args.key or os.environ.get("OPENAI_API_KEY")
                client = ChatClient(args.url or _DEFAULT_URL, key)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            session = ChatSession(client, args.model_name, args.system_prompt, sampling)
            if args.quick is None:
                return session.run()
            session.say(args.quick)
        except ServerError as error:
            raise ServerError(printable(str(error), is_prose=True)) from error
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except BrokenPipeError:  # stdout was closed, as by `head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _check_source(args: argparse.Namespace) -> None:
    if args.model and args.url:
        raise OptionError("Give MODEL or --url, not both. --model-name chooses among a server's.")
    unused = local_server.given_flags(args)
    if unused and not args.model:
        raise OptionError(
            f"{', '.join(unused)} cannot change a running server. Name a MODEL to load, before any "
            "flag that takes a list."
        )
