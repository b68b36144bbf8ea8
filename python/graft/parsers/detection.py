"""Finds out from a checkpoint's files how its model writes reasoning and tool calls."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from graft.errors import OptionError
from graft.parsers.reasoning_formats import GRANITE_3_3, REASONING_FORMATS, ReasoningFormat
from graft.parsers.section_calls import DEEPSEEK_V3, KIMI_K2
from graft.parsers.tool_formats import TOOL_FORMATS

if TYPE_CHECKING:
    from graft.parsers.response_template import Kind, ResponseTemplate

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

# The values of both parser flags that name no format. BY_TEMPLATE is vLLM's.
AUTO, BY_TEMPLATE, NO_PARSER = "auto", "hf", "none"
TOOL_PARSERS = (AUTO, NO_PARSER, BY_TEMPLATE, *TOOL_FORMATS)
REASONING_PARSERS = (AUTO, NO_PARSER, BY_TEMPLATE, *REASONING_FORMATS)

# Each format with texts that a chat template has only if it uses that format. The first row wins.
_TOOL_SIGNS = [
    ("openai", ["<|channel|>", "<|call|>"]),
    ("muse_glimmer", ["<atem:invoke"]),
    ("gemma4", ["<|tool_call>"]),
    ("deepseek_v3", [DEEPSEEK_V3.separator, "```json"]),
    ("deepseek_v31", [DEEPSEEK_V3.separator]),
    ("kimi_k2", [KIMI_K2.begin]),
    ("glm47", ["</arg_key><arg_value>"]),
    ("glm45", ["<arg_key>"]),
    ("qwen3_coder", ["<function=", "<parameter="]),
    ("nemotron_json", ["<TOOLCALL>"]),
    ("granite4", ["<|start_of_role|>", "</tool_call>"]),
    ("granite", ["<|start_of_role|>", "available_tools"]),
    ("granite", ["<|start_of_role|>", "<|tool_call|>"]),
    ("hermes", ["<tool_call>"]),
    ("mistral", ["[TOOL_CALLS]"]),
    ("lfm2", ["<|tool_call_start|>"]),
    ("lfm2", ["List of tools: "]),
    ("olmo3", ["<function_calls>", "<functions>"]),
    ("phi4_mini_json", ["<|/tool|>"]),
    ("llama4_pythonic", ["[func_name1("]),
    ("llama3_json", ["ipython", '"parameters": ']),
]
# None of these is open by default, which would hide the answer of a model that does not reason.
_REASONING_SIGNS = [
    (REASONING_FORMATS["openai_gptoss"], ["<|channel|>analysis"]),
    (REASONING_FORMATS["muse_glimmer"], [" to=self<|message|>"]),
    (REASONING_FORMATS["gemma4"], ["<channel|>"]),
    (REASONING_FORMATS["mistral"], ["[THINK]"]),
    (REASONING_FORMATS["granite"], ["Here is my thought process:"]),
    (REASONING_FORMATS["kimi_k2"], ["</think>", KIMI_K2.begin]),
    (GRANITE_3_3, ["</think>", "<response></response>"]),
    (REASONING_FORMATS["qwen3"], ["</think>"]),
    (REASONING_FORMATS["qwen3"], ["<think>"]),
]


@dataclass(frozen=True)
class CheckpointFormats:
    """What a checkpoint's files say of its replies.

    A response template says how to read a reply, but not how to constrain one. So constrained
    replies are read with `reasoning` and `tool_parser` even if there is a template.
    """

    reasoning: ReasoningFormat | None = None
    tool_parser: str | None = None  # a key of TOOL_FORMATS
    template: "ResponseTemplate | None" = None
    template_markers: tuple[str, ...] = ()  # the special tokens that the template looks for
    why_no_template: str = "tokenizer_config.json has no response_template"

    def require_template(self, option: str, kind: "Kind") -> None:
        """Raises OptionError, which names `option`, unless the template has a field of `kind`."""
        if not self.template or not self.template.field(kind):
            cause = (
                f"its response_template has no {kind}" if self.template else self.why_no_template
            )
            raise OptionError(f"{option}: hf cannot read this model: {cause}. Name another parser.")


def detect_formats(
    chat_template: str, response_template: object, special_tokens: Iterable[str]
) -> CheckpointFormats:
    """A response template that cannot be used is only warned of, since the model still runs."""
    reasoning = _first_match(_REASONING_SIGNS, chat_template)
    tool_parser = _first_match(_TOOL_SIGNS, chat_template)
    if response_template is None:
        return CheckpointFormats(reasoning, tool_parser)
    # The regex package is loaded on first use.
    from graft.parsers.response_template import ResponseTemplate, TemplateError

    try:
        template = ResponseTemplate(response_template)
    except TemplateError as error:
        cause = f"the response_template of tokenizer_config.json {error}"
        logger.warning("Parsers are chosen by the chat template, since %s.", cause)
        return CheckpointFormats(reasoning, tool_parser, why_no_template=cause)
    field = template.field("reasoning")
    if not reasoning and field and field.open and field.close:
        start, end = field.open.literal, field.close.literal
        reasoning = ReasoningFormat(start, end) if start and end else None
    markers = tuple(filter(template.mentions, special_tokens))
    return CheckpointFormats(reasoning, tool_parser, template, markers)


def _first_match(rows: Sequence[tuple[_T, Sequence[str]]], text: str) -> _T | None:
    return next((found for found, signs in rows if all(sign in text for sign in signs)), None)
