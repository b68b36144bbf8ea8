"""How each model family writes tool calls, keyed by vLLM's --tool-call-parser names."""

import secrets
import string
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

from graft.parsers import json_calls
from graft.parsers.json_calls import NAME_CHARACTERS
from graft.parsers.scanner import MalformedError, Reading, Scanner
from graft.parsers.values import GEMMA, GEMMA_QUOTE, PYTHON, escaped, read_items, read_value
from graft.parsers.writer import Writer
from graft.parsers.xml_calls import read_qwen_xml


def _openai_id() -> str:
    return f"chatcmpl-tool-{uuid.uuid4().hex}"


def _mistral_id() -> str:
    """Mistral's templates refuse a conversation that holds any other kind of id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolFormat:
    # Reads one or more calls, starting at an opener.
    read: Callable[[Scanner, Writer], Reading[None]]
    openers: tuple[str, ...] = ()
    leading_openers: tuple[str, ...] = ()  # recognized only before any content
    inner_markers: tuple[str, ...] = ()
    new_call_id: Callable[[], str] = _openai_id

    @property
    def markers(self) -> tuple[str, ...]:
        """Texts that must reach the parser even if they are special tokens."""
        return self.openers + self.inner_markers

    def only_at_start(self) -> "ToolFormat":
        """This format with openers recognized only at the start, so an answer may contain them."""
        leading = self.openers + self.leading_openers
        return replace(self, openers=(), leading_openers=leading, inner_markers=self.markers)


def _read_pythonic(scanner: Scanner, writer: Writer) -> Reading[None]:
    """[f(a=1), g(b="x")]. Without a leading marker, the names must be tools of the request."""
    marker = yield from scanner.accept("<|python_tag|>", "<|python_start|>")

    def argument(separator: str) -> Reading[None]:
        key = yield from scanner.word(r"[-\w]")
        yield from scanner.expect("=")
        writer.arguments(f'{separator}"{escaped(key)}": ')
        yield from read_value(scanner, PYTHON, writer.arguments)

    def call(_: str) -> Reading[None]:
        name = yield from scanner.word(NAME_CHARACTERS)
        if not marker and name not in writer.schemas:
            raise MalformedError
        yield from scanner.expect("(")
        writer.start_call(name)
        writer.arguments("{")
        yield from read_items(scanner, ")", argument)
        writer.arguments("}")
        writer.end_call()

    yield from scanner.expect("[")
    if (yield from scanner.peek("]")):
        raise MalformedError
    yield from read_items(scanner, "]", call)
    yield from scanner.accept("<|python_end|>")


def _read_gemma4(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<|tool_call>call:f{a:1,b:<|"|>x<|"|>}<tool_call|>"""
    yield from scanner.expect("<|tool_call>")
    yield from scanner.expect("call:")
    name = yield from scanner.word(NAME_CHARACTERS)
    yield from json_calls.read_arguments(scanner, writer, name, GEMMA)
    yield from scanner.accept("<tool_call|>")


_LLAMA_OPENERS = ("<|python_tag|>", "<|python_start|>")
_LLAMA_JSON = ToolFormat(
    json_calls.read_llama, (*_LLAMA_OPENERS, "{"), ("[",), inner_markers=("<|python_end|>",)
)
_PYTHONIC = ToolFormat(_read_pythonic, _LLAMA_OPENERS, ("[",), inner_markers=("<|python_end|>",))
_QWEN_XML = ToolFormat(
    read_qwen_xml, ("<tool_call>", "<function="), inner_markers=("</tool_call>",)
)

TOOL_FORMATS = {
    "hermes": ToolFormat(json_calls.read_hermes, ("<tool_call>",), inner_markers=("</tool_call>",)),
    "llama3_json": _LLAMA_JSON,
    "llama4_json": _LLAMA_JSON,
    "llama4_pythonic": _PYTHONIC,
    "pythonic": _PYTHONIC,
    "mistral": ToolFormat(
        json_calls.read_mistral,
        ("[TOOL_CALLS]",),
        inner_markers=("[ARGS]", "[CALL_ID]"),
        new_call_id=_mistral_id,
    ),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "gemma4": ToolFormat(
        _read_gemma4, ("<|tool_call>",), inner_markers=("<tool_call|>", GEMMA_QUOTE)
    ),
}

# For a reply that a grammar constrains to a JSON list of calls (tool_choice "required").
REQUIRED_FORMAT = ToolFormat(json_calls.read_object_or_list, leading_openers=("[",))


def named_format(name: str) -> ToolFormat:
    """For a reply that a grammar constrains to the arguments of the tool `name`."""
    return ToolFormat(
        lambda scanner, writer: json_calls.read_arguments(scanner, writer, name),
        leading_openers=("{",),
    )
