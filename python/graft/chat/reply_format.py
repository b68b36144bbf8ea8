"""Combines the parser flags, the checkpoint's formats and a turn's tools into a reply's parser."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graft.base.files import Json
from graft.chat.reply_reader import Parser
from graft.chat.tool_use import ToolChoice, ToolUse, plan_tool_use
from graft.errors import OptionError, brief
from graft.parsers import REQUIRED_FORMAT, TOOL_FORMATS, ReasoningFormat, ReplyParser
from graft.parsers.detection import AUTO, BY_TEMPLATE, TOOL_PARSERS
from graft.parsers.message_parser import MessageParser
from graft.parsers.reasoning_formats import MESSAGE_FORMATS, MessageFormat
from graft.runtime.model import Model
from graft.types.sampling_params import SamplingParams

if TYPE_CHECKING:
    from graft.parsers.response_template import ResponseTemplate

_FROM_CHECKPOINT = (None, AUTO, BY_TEMPLATE)


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningFormat | None
    tool_use: ToolUse
    tools: list[Json] | None  # None if the reply is not searched for calls
    markers: tuple[str, ...]  # must reach the parser even if they are special tokens
    # Required calls get ids of the family's kind too, since its chat template sees them later.
    new_call_id: Callable[[str, int], str]
    template: "ResponseTemplate | None" = None  # if set, it alone reads the reply

    def new_parser(self, prompt: Callable[[], str], end_token: Callable[[], str]) -> Parser | None:
        reasoning, calls = self.reasoning, self.tool_use.format
        if self.template:
            from graft.parsers.template_parser import TemplateParser

            return TemplateParser(self.template, prompt(), self.tools, end_token)
        if isinstance(reasoning, MessageFormat):
            return MessageParser(reasoning, calls, prompt(), self.tools or ())
        if reasoning or calls:
            return ReplyParser(reasoning, calls, prompt() if reasoning else "", self.tools or ())
        return None


def choose_reply_format(
    model: Model, choice: ToolChoice | None, params: SamplingParams, *, splits_reasoning: bool
) -> ReplyFormat:
    formats, template = model.formats, None
    if splits_reasoning and model.args.reasoning_parser in _FROM_CHECKPOINT:
        template = formats.template
    reasoning = model.reasoning if splits_reasoning else None
    if choice and choice.parser in (AUTO, BY_TEMPLATE):
        template = template if template and template.field("tool_calls") else None
        parser = formats.tool_parser or (BY_TEMPLATE if template else None)
        choice = dataclasses.replace(choice, parser=parser)
    elif choice:
        template = None
    family = (choice and choice.parser) or ""
    reasoning = MESSAGE_FORMATS.get(family, reasoning)
    tool_use = plan_tool_use(choice, params.structured_outputs, model.tokenizer)
    # Reasoning that nobody asked for could use up a max_tokens that was sized for the answer. A
    # reply made of messages cannot do without its format.
    is_asked_for = model.args.reasoning_parser or params.thinking_token_budget is not None
    is_constrained = params.structured_outputs or (choice and choice.is_required)
    if is_constrained and not is_asked_for and not isinstance(reasoning, MessageFormat):
        reasoning = None
    tools = choice.tools if choice else None
    new_call_id = TOOL_FORMATS.get(family, REQUIRED_FORMAT).new_call_id
    if template and not tool_use.constraint:
        markers = formats.template_markers
        return ReplyFormat(reasoning, tool_use, tools, markers, new_call_id, template)
    markers = tuple(marker for one in (reasoning, tool_use.format) if one for marker in one.markers)
    return ReplyFormat(reasoning, tool_use, tools, markers, new_call_id)


def check_tool_parser(model: Model, name: str | None) -> None:
    """Raises OptionError if the tool parser `name` cannot work with the model and its flags."""
    if name not in (None, *TOOL_PARSERS):
        raise OptionError(f"tool_call_parser must be one of {TOOL_PARSERS}, not {brief(name)}.")
    names = (name, model.args.reasoning_parser)
    if BY_TEMPLATE in names and any(one not in _FROM_CHECKPOINT for one in names):
        raise OptionError(
            "The hf parser reads both tool calls and reasoning, so it cannot be combined with "
            "another. Leave out --tool-call-parser or --reasoning-parser."
        )
    if name == BY_TEMPLATE:
        model.formats.require_template("tool_call_parser", "tool_calls")
