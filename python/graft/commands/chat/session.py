"""A conversation in the terminal."""

import contextlib
import difflib
import os
import sys
from collections.abc import Callable

from graft.base.files import Json
from graft.commands.chat.client import ChatClient, ServerError
from graft.commands.screen import printable
from graft.errors import brief

_HELP = """\
/adapter NAME  answer with this adapter from now on; without a name, with the base model
/adapters      list the base model and its adapters
/retry         answer the last message again
/system TEXT   set the system prompt; without a text, remove it
/reset         forget the conversation
/quit          leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to go on in the next. Start it with // to send a /."""
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class ChatSession:
    def __init__(
        self, client: ChatClient, model: str | None, system_prompt: str | None, sampling: Json
    ) -> None:
        self._client = client
        self._system_prompt = system_prompt
        self._sampling = sampling
        self._turns: list[Json] = []
        self._model = self._listed(model)
        self._is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
        self._has_failed = False

    def run(self) -> int:
        """Reads messages and commands up to the end of input. Returns the exit status."""
        if self._is_interactive:
            self._enable_line_editing()
            print("Type a message, or /help.")
        while True:
            try:
                line = self._read_message()
                if line in ("/quit", "/exit"):
                    break
                self._handle(line)
            except EOFError:
                print(end="\n" if self._is_interactive else "")
                break
            except KeyboardInterrupt:
                if not self._is_interactive:
                    raise
                print()
            except ServerError as error:
                self._complain(str(error))
        return int(self._has_failed and not self._is_interactive)

    def say(self, text: str) -> None:
        self._answer([*self._turns, {"role": "user", "content": text}])

    def _handle(self, line: str) -> None:
        name, _, argument = line.partition(" ")
        commands: dict[str, Callable[[str], None]] = {
            "/adapter": self._switch,
            "/adapters": self._list,
            "/retry": self._retry,
            "/system": self._set_system_prompt,
            "/reset": lambda _: self._turns.clear(),
            "/help": lambda _: print(_HELP),
        }
        if name in commands:
            commands[name](argument.strip())
        elif line.startswith("/") and not line.startswith("//"):
            self._complain(f"{brief(name)} is no command. /help lists them.")
        elif line:
            self.say(line.removeprefix("/"))

    def _switch(self, name: str) -> None:
        self._model = self._listed(name)

    def _list(self, _: str) -> None:
        for name in self._client.models():
            print("*" if name == self._model else " ", printable(name, is_prose=True))

    def _retry(self, _: str) -> None:
        if self._turns:
            self._answer(self._turns[:-1])
        else:
            self._complain("There is no message to answer again.")

    def _set_system_prompt(self, text: str) -> None:
        self._system_prompt = text

    def _listed(self, name: str | None) -> str:
        names = self._client.models()
        if not names:
            raise ServerError("The server lists no model.")
        if name and name not in names:
            nearest = ", ".join(map(brief, difflib.get_close_matches(name, names, 5, cutoff=0)))
            raise ServerError(f"There is no model or adapter {brief(name)}. Try {nearest}.")
        return name or names[0]

    def _answer(self, turns: list[Json]) -> None:
        """Streams an answer. The history keeps a partial answer, but not a refused message."""
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        request = self._sampling | {"model": self._model, "messages": system + turns}
        shown = {"reasoning": "", "content": "", "finish_reason": ""}
        try:
            for kind, text in self._client.deltas(request):
                if kind == "content" and shown["reasoning"] and not shown["content"]:
                    _show("\n", is_dim=True)
                shown[kind] += text
                if kind != "finish_reason":
                    _show(text, is_dim=kind == "reasoning")
        finally:
            if any(shown.values()):
                self._turns = [*turns, {"role": "assistant", "content": shown["content"]}]
                print(flush=True)
        if shown["finish_reason"] == "length":
            print("(Cut off by --max-tokens or the length of the context.)", file=sys.stderr)

    def _read_message(self) -> str:
        name = printable(self._model.rstrip("/").rpartition("/")[2], is_prose=True)
        lines = [input(f"{name}> " if self._is_interactive else "")]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("... " if self._is_interactive else "")]
        return "\n".join(lines).removeprefix("\ufeff").strip()

    def _complain(self, message: str) -> None:
        self._has_failed = True
        print(f"error: {printable(message, is_prose=True)}", file=sys.stderr)

    @staticmethod
    def _enable_line_editing() -> None:
        with contextlib.suppress(ImportError):
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message


def _show(text: str, *, is_dim: bool) -> None:
    """Reasoning is dimmed on a terminal, and otherwise goes to stderr."""
    text = printable(text, is_prose=True)
    if is_dim and not sys.stdout.isatty():
        print(text, end="", file=sys.stderr, flush=True)
    else:
        is_styled = is_dim and not os.environ.get("NO_COLOR")
        print(f"{_DIM}{text}{_PLAIN}" if is_styled else text, end="", flush=True)
