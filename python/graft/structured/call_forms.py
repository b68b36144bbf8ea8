"""The exact text around a call in each family, as its chat template writes it.

In a `head`, NAME stands for the tool's name and NUMBER for a count.
"""

from collections.abc import Container
from dataclasses import dataclass

from graft.parsers import section_calls
from graft.parsers.reasoning_formats import MESSAGE_START, MUSE


@dataclass(frozen=True)
class Form:
    """TRIGGER LEAD HEAD arguments TAIL (SEPARATOR HEAD arguments TAIL)* END"""

    trigger: str  # where free text ends
    head: str
    tail: str
    lead: str = ""
    separator: str | None = None  # None if each call has its own trigger
    end: str = ""
    # The text before and after each argument, where NAME is the argument's. None for JSON.
    argument: tuple[str, str] | None = None


def _listed(trigger: str, lead: str = "[", end: str = "]") -> Form:
    return Form(trigger, '{"name": "NAME", "arguments": ', "}", lead, ", ", end)


def _section(markers: section_calls.Section, head: str, tail: str = "", gap: str = "") -> Form:
    head = markers.call_begin + head.format(markers.separator)
    return Form(markers.begin, head, tail + markers.call_end, "", gap, markers.end)


LLAMA_FORMS = [
    Form('{"name":', ' "NAME", "parameters": ', "}"),
    Form('{"type": "function"', ', "name": "NAME", "parameters": ', "}"),
    Form("<|python_tag|>", '{"name": "NAME", "parameters": ', "}"),
]
_HERMES = [Form("<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n</tool_call>")]
_PARAMETER = ("<parameter=NAME>\n", "\n</parameter>\n")
_QWEN_XML = [
    Form("<tool_call>", "\n<function=NAME>\n", "</function>\n</tool_call>", argument=_PARAMETER),
    Form("<function=", "NAME>\n", "</function>", argument=_PARAMETER),
]


def _glm(gap: str) -> list[Form]:
    argument = (f"<arg_key>NAME</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return [Form("<tool_call>", f"NAME{gap}", "</tool_call>", argument=argument)]


_FORMS = {
    **dict.fromkeys(("hermes", "qwen3_json", "granite4"), _HERMES),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA_FORMS),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "granite_toolcall_parser"), _QWEN_XML),
    "mistral": [Form("[TOOL_CALLS]", '[{"name": "NAME", "arguments": ', "}]")],
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "deepseek_v3": [
        _section(section_calls.DEEPSEEK_V3, "function{}NAME\n```json\n", "\n```", "\n")
    ],
    "deepseek_v31": [_section(section_calls.DEEPSEEK_V31, "NAME{}")],
    "kimi_k2": [_section(section_calls.KIMI_K2, "functions.NAME:NUMBER{}")],
    "granite": [_listed("<|tool_call|>"), _listed("<tool_call>")],
    "nemotron_json": [_listed("<TOOLCALL>", end="]</TOOLCALL>")],
    "phi4_mini_json": [
        _listed("functools[", lead=""),
        _listed("<|tool_call|>", end="]<|/tool_call|>"),
    ],
    # These two start with a message's header. gpt-oss ends its turn after one call.
    "openai": [
        Form("", "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", "")
    ],
    "muse_glimmer": [
        Form(
            "",
            ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n',
            "</atem:invoke>\n</atem:function_calls>",
            separator=f"{MUSE.end}{MESSAGE_START}assistant",
            argument=('<atem:parameter name="NAME">', "</atem:parameter>\n"),
        )
    ],
}


def forms_of(parser: str, special_tokens: Container[str]) -> list[Form]:
    """Empty if no schema can be enforced in the parser's notation."""
    if parser == "mistral" and "[ARGS]" in special_tokens:
        return [Form("[TOOL_CALLS]", "NAME[ARGS]", "")]
    return _FORMS.get(parser, [])
