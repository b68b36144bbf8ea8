"""What a chat request's tools and tool_choice mean for generating and for reading the reply."""

import re
from dataclasses import dataclass, field

from graft.errors import InvalidRequestError, brief
from graft.files import Json
from graft.parsers import REQUIRED_FORMAT, TOOL_FORMATS, ToolFormat, named_format
from graft.parsers.json_calls import NAME_CHARACTERS
from graft.server.context import Target
from graft.server.protocol import ChatRequest
from graft.structured import calls
from graft.structured.params import StructuredOutputsParams


@dataclass(frozen=True)
class ToolUse:
    constraint: StructuredOutputsParams | None
    format: ToolFormat | None = None  # None if the reply holds no calls
    tools: list[Json] = field(default_factory=list)
    finish_reason: str = "tool_calls"  # of a reply that ends with a call made
    is_forced: bool = False


def tool_use(target: Target, request: ChatRequest) -> ToolUse:
    choice, constraint = request.tool_choice or "auto", request.constraint()
    if choice == "none" or (choice == "auto" and not request.tools):
        return ToolUse(constraint)
    if not request.tools:
        raise _invalid_choice("needs tools")
    functions = _functions(request.tools)
    parser = target.args.tool_call_parser
    if choice == "auto":
        if not (parser and target.args.enable_auto_tool_choice):
            raise _invalid_choice(
                '"auto", the default with tools, needs the server to be started with '
                "--enable-auto-tool-choice and --tool-call-parser"
            )
        specials = target.model.tokenizer.special_ids_by_text
        if constraint and constraint.param == "response_format" and not constraint.structural_tag:
            either = calls.calls_or_answer(parser, functions, specials, constraint)
            return ToolUse(either, TOOL_FORMATS[parser].only_at_start(), request.tools)
        if constraint:  # it governs the whole reply, so there can be no call
            return ToolUse(constraint)
        strict = calls.strict_calls(parser, functions, specials)
        return ToolUse(strict, TOOL_FORMATS[parser], request.tools)

    name = None if choice == "required" else _chosen_name(choice, functions)
    if not parser:
        raise _invalid_choice("needs the server to be started with --tool-call-parser")
    # response_format describes content, which a forced call does not have.
    if constraint and constraint.param != "response_format":
        raise _invalid_choice(f"forces a call, so {constraint.param} cannot be met. Send only one")
    if name is None:
        required = calls.required_calls(functions, is_single=not request.parallel_tool_calls)
        return ToolUse(required, REQUIRED_FORMAT, request.tools, is_forced=True)
    # As in OpenAI's API, a call that the request chose is an ordinary end.
    named = calls.named_call(functions[name])
    return ToolUse(named, named_format(name), request.tools, "stop", is_forced=True)


def _functions(tools: list[Json]) -> dict[str, Json]:
    functions = {}
    for index, tool in enumerate(tools):
        function = tool.get("function")
        is_valid = (
            tool.get("type", "function") == "function"
            and isinstance(function, dict)
            and isinstance(function.get("parameters"), dict | None)
            and isinstance(name := function.get("name"), str)
            and re.fullmatch(f"{NAME_CHARACTERS}+", name)
        )
        if not is_valid:
            raise InvalidRequestError(
                f'tools[{index}] must be like {{"type": "function", "function": {{"name": '
                f'"a_word", "parameters": {{...}}}}}}, not {brief(tool)}.',
                "tools",
            )
        functions[tool["function"]["name"]] = tool["function"]
    return functions


def _chosen_name(choice: str | Json, functions: dict[str, Json]) -> str:
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str):
        raise _invalid_choice(
            'must be "none", "auto", "required" or {"type": "function", "function": {"name": '
            f"...}}}}, not {brief(choice)}"
        )
    if name not in functions:
        raise _invalid_choice(f"names {brief(name)}, which is not among the tools")
    return name


def _invalid_choice(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice {cause}.", "tool_choice")
