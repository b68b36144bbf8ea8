"""How each model family writes tool calls, keyed by vLLM's --tool-call-parser names."""

import secrets
import string
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

from graft.parsers import json_calls, pythonic_calls, section_calls, xml_calls
from graft.parsers.json_calls import NAME_CHARACTERS
from graft.parsers.scanner import Reading, Scanner
from graft.parsers.values import GEMMA, GEMMA_QUOTE
from graft.parsers.writer import Writer


def _openai_id(_name: str, _number: int) -> str:
    return f"chatcmpl-tool-{uuid.uuid4().hex}"


def _mistral_id(_name: str, _number: int) -> str:
    """Mistral's templates refuse a conversation that holds any other kind of id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _kimi_id(name: str, number: int) -> str:
    """Kimi's templates show the id in the place of the function's name."""
    return f"functions.{name}:{number}"


@dataclass(frozen=True)
class ToolFormat:
    # Reads one or more calls, starting at an opener. None if a call is a message to its function,
    # which a MessageParser reads.
    read: Callable[[Scanner, Writer], Reading[None]] | None
    openers: tuple[str, ...] = ()
    leading_openers: tuple[str, ...] = ()  # recognized only before any content
    inner_markers: tuple[str, ...] = ()
    # Takes the function's name, and how many calls come before it in the conversation.
    new_call_id: Callable[[str, int], str] = _openai_id

    @property
    def markers(self) -> tuple[str, ...]:
        """Texts that must reach the parser even if they are special tokens."""
        return self.openers + self.inner_markers

    def only_at_start(self) -> "ToolFormat":
        """This format with openers recognized only at the start, so an answer may contain them."""
        leading = self.openers + self.leading_openers
        return replace(self, openers=(), leading_openers=leading, inner_markers=self.markers)


def _read_gemma4(scanner: Scanner, writer: Writer) -> Reading[None]:
    """<|tool_call>call:f{a:1,b:<|"|>x<|"|>}<tool_call|>"""
    yield from scanner.expect("<|tool_call>")
    yield from scanner.expect("call:")
    name = yield from scanner.word(NAME_CHARACTERS)
    yield from json_calls.read_arguments(scanner, writer, name, GEMMA)
    yield from scanner.accept("<tool_call|>")


def _marked_json(openers: tuple[str, ...], closers: tuple[str, ...] = ()) -> ToolFormat:
    """OPENER {"name": "f", "arguments": {"a": 1}} CLOSER, or the same with a list of calls."""

    def read(scanner: Scanner, writer: Writer) -> Reading[None]:
        if (yield from scanner.expect(*openers)).endswith("["):
            scanner.unread("[")
        yield from json_calls.read_object_or_list(scanner, writer)
        yield from scanner.accept(*closers)

    return ToolFormat(read, openers, inner_markers=closers)


def _section(section: section_calls.Section) -> ToolFormat:
    return ToolFormat(section.read, (section.begin,), inner_markers=section.inner_markers)


_HERMES = _marked_json(("<tool_call>",), ("</tool_call>",))
_LLAMA_OPENERS = ("<|python_tag|>", "<|python_start|>")
_LLAMA_JSON = ToolFormat(
    json_calls.read_llama, (*_LLAMA_OPENERS, "{"), ("[",), inner_markers=("<|python_end|>",)
)
_PYTHONIC = ToolFormat(
    pythonic_calls.read_pythonic, _LLAMA_OPENERS, ("[",), inner_markers=("<|python_end|>",)
)
_QWEN_XML = ToolFormat(
    xml_calls.read_qwen_xml, ("<tool_call>", "<function="), inner_markers=("</tool_call>",)
)
_GLM = ToolFormat(
    xml_calls.read_glm,
    ("<tool_call>",),
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
)

TOOL_FORMATS = {
    "hermes": _HERMES,
    "qwen3_json": _HERMES,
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
    "openai": ToolFormat(None),
    "muse_glimmer": ToolFormat(xml_calls.read_muse, ("<atem:function_calls>",)),
    "deepseek_v3": _section(section_calls.DEEPSEEK_V3),
    "deepseek_v31": _section(section_calls.DEEPSEEK_V31),
    "kimi_k2": replace(_section(section_calls.KIMI_K2), new_call_id=_kimi_id),
    "glm45": _GLM,
    "glm47": _GLM,
    "granite": _marked_json(("<|tool_call|>", "<tool_call>")),
    "granite4": _HERMES,
    "granite_toolcall_parser": _QWEN_XML,
    "nemotron_json": _marked_json(("<TOOLCALL>",), ("</TOOLCALL>",)),
    "phi4_mini_json": _marked_json(("functools[", "<|tool_call|>"), ("<|/tool_call|>",)),
    "lfm2": ToolFormat(
        pythonic_calls.read_lfm2, ("<|tool_call_start|>",), inner_markers=("<|tool_call_end|>",)
    ),
    "olmo3": ToolFormat(
        pythonic_calls.read_olmo3, ("<function_calls>",), inner_markers=("</function_calls>",)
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
