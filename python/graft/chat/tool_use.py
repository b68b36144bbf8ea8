"""Decides how a turn's tool choice constrains generation, and how its calls are parsed."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.parsers import REQUIRED_FORMAT, TOOL_FORMATS, ToolFormat, named_format
from graft.parsers.detection import AUTO, NO_PARSER
from graft.parsers.json_calls import NAME_CHARACTERS
from graft.structured import calls
from graft.structured.params import StructuredOutputsParams

if TYPE_CHECKING:
    from graft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolChoice:
    """The tools that a reply may call, and whether it must call one."""

    tools: list[Json]
    # The model's syntax for calls, as a value of --tool-call-parser. None if the flags do not allow
    # this kind of choice.
    parser: str | None
    is_required: bool = False
    required_name: str | None = None  # with is_required: the one tool to call
    allows_parallel_calls: bool = True
    # Whether the turn's structured output applies only to a text answer, and so leaves calls
    # possible. Otherwise it governs the whole reply.
    constrains_only_answers: bool = False

    @classmethod
    def of(
        cls, given: str | Json | None, tools: list[Json] | None, parser: str | None
    ) -> "ToolChoice | None":
        """Reads a `tool_choice` of OpenAI's form. None if the reply is to have no calls."""
        given = given or "auto"
        if given == "none" or (given == "auto" and not tools):
            return None
        if not tools:
            raise invalid_tool_choice("needs tools")
        name = None if given in ("auto", "required") else _function_name(given)
        parser = None if parser == NO_PARSER else parser or AUTO
        return cls(tools, parser, is_required=given != "auto", required_name=name)


@dataclass(frozen=True)
class ToolUse:
    constraint: StructuredOutputsParams | None  # for the whole reply
    format: ToolFormat | None = None  # None if the reply cannot hold calls


def plan_tool_use(
    choice: ToolChoice | None, constraint: StructuredOutputsParams | None, tokenizer: "Tokenizer"
) -> ToolUse:
    """Combines the tool choice, whose parser is not AUTO, with the turn's structured output."""
    if choice is None:
        return ToolUse(constraint)
    functions = _functions(choice.tools)
    if choice.required_name not in (None, *functions):
        name = brief(choice.required_name)
        raise invalid_tool_choice(f"names {name}, which is not among the tools")
    if choice.parser is None:
        raise invalid_tool_choice(
            "needs the server to be started with --tool-call-parser"
            if choice.is_required
            else '"auto", the default with tools, needs the server to be started with '
            "--enable-auto-tool-choice and --tool-call-parser"
        )
    if choice.is_required:
        if constraint and not choice.constrains_only_answers:
            cause = f"forces a call, so {constraint.param} cannot be met. Send only one"
            raise invalid_tool_choice(cause)
        return _required(choice, functions)

    specials, syntax = tokenizer.special_ids_by_text, TOOL_FORMATS.get(choice.parser)
    if constraint is None:
        return ToolUse(calls.strict_calls(choice.parser, functions, specials), syntax)
    if choice.constrains_only_answers and not constraint.structural_tag:
        either = calls.calls_or_answer(choice.parser, functions, specials, constraint)
        return ToolUse(either, syntax and syntax.only_at_start())
    return ToolUse(constraint)


def invalid_tool_choice(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice {cause}.", "tool_choice")


def _required(choice: ToolChoice, functions: dict[str, Json]) -> ToolUse:
    name = choice.required_name
    # A model that calls by sending a message of JSON is held to its own way.
    if (syntax := TOOL_FORMATS.get(choice.parser or "")) and not syntax.read:
        allowed = {name: functions[name]} if name else functions
        return ToolUse(calls.required_message(str(choice.parser), allowed), syntax)
    if name is None:
        is_single = not choice.allows_parallel_calls
        return ToolUse(calls.required_calls(functions, is_single=is_single), REQUIRED_FORMAT)
    return ToolUse(calls.named_call(functions[name]), named_format(name))


def _function_name(choice: str | Json) -> str:
    match choice:
        case {"function": {"name": str(name)}}:
            return name
    raise invalid_tool_choice(
        'must be "none", "auto", "required" or {"type": "function", "function": {"name": '
        f"...}}}}, not {brief(choice)}"
    )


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
