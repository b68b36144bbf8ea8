"""How each model family delimits reasoning, keyed by vLLM's --reasoning-parser names."""

import re
from dataclasses import dataclass, replace
from typing import Literal

Phase = Literal["open", "closed", "undecided"]

# The last marker before the model's own text, in the chat templates of reasoning models.
_TURN_STARTS = (
    "<|im_start|>",
    "<|end_header_id|>",
    "<|header_end|>",
    "<\uff5cAssistant\uff5c>",
    "<start_of_turn>",
    "<|turn>",
    "<tool_response|>",
    "[/INST]",
    "[/TOOL_RESULTS]",
    "<\uff5ctool\u2581output\u2581end\uff5c>",
    "<|assistant|>",
    "<|im_middle|>",
    "<|end_of_role|>",
    "<SPECIAL_11>",
)
MESSAGE_START, BODY_START = "<|start|>", "<|message|>"


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    label: str = ""  # follows `start`, and is no part of the reasoning
    is_open_by_default: bool = False  # the model may leave out `start`
    may_follow_content: bool = False
    call_opener: str | None = None  # a complete tool call with this opener also ends reasoning
    answer_tags: tuple[str, ...] = ()  # surround the answer, and are no part of it

    @property
    def markers(self) -> tuple[str, ...]:
        """Texts that must reach the parser even if they are special tokens."""
        return (self.start, self.end, *self.answer_tags)

    def phase_after(self, prompt: str) -> Phase:
        """Whether the prompt leaves the reasoning open, closed, or for the model to decide.

        Only the model's current turn counts, since user messages and earlier turns may contain the
        markers too.
        """
        turn_start = max(prompt.rfind(marker) for marker in _TURN_STARTS)
        if turn_start < 0:  # unknown template: trust only a marker at the very end
            ending = prompt.rstrip().removesuffix(self.label.rstrip())
            turn = next(
                (marker for marker in (self.start, self.end) if ending.endswith(marker)), ""
            )
        else:
            turn = prompt[turn_start:]
        opened, closed = turn.rfind(self.start), turn.rfind(self.end)
        if closed > opened:
            return "closed"
        return "open" if opened >= 0 or self.is_open_by_default else "undecided"


@dataclass(frozen=True, kw_only=True)
class MessageFormat(ReasoningFormat):
    """A reply is a series of messages: <|start|>assistant HEADER <|message|> BODY END.

    The prompt holds the first <|start|>assistant. `start` is the header of a message of reasoning.
    """

    answer_header: str
    last_ends: tuple[str, ...]  # these end the last message of a turn, and `end` any other
    header_markers: tuple[str, ...] = ()

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.end, *self.last_ends)

    @property
    def markers(self) -> tuple[str, ...]:
        return (MESSAGE_START, BODY_START, *self.header_markers, *self.ends)

    def is_reasoning(self, header: str) -> bool:
        sign = re.escape(self.start.removesuffix(BODY_START).strip())
        return re.search(rf"{sign}(?![^\s<])", header) is not None

    def phase_after(self, prompt: str) -> Phase:
        _, start, message = prompt.rpartition(MESSAGE_START)
        if start and message == "assistant":
            return "undecided"
        header, _, body = message.partition(BODY_START)
        return "open" if start and self.is_reasoning(header) and self.end not in body else "closed"


_THINK = ReasoningFormat("<think>", "</think>")
_THINK_OR_CALL = replace(_THINK, call_opener="<tool_call>")
GRANITE_3_3 = replace(_THINK, answer_tags=("<response>", "</response>"))
# Harmony, the format of gpt-oss.
HARMONY = MessageFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    answer_header="<|channel|>final<|message|>",
    last_ends=("<|return|>", "<|call|>"),
    header_markers=("<|channel|>", "<|constrain|>"),
)
MUSE = MessageFormat(
    " to=self<|message|>", "<|eom|>", answer_header=" to=user<|message|>", last_ends=("<|eot|>",)
)
# The tool parsers whose calls are messages, and so imply a format of reasoning.
MESSAGE_FORMATS = {"openai": HARMONY, "muse_glimmer": MUSE}

REASONING_FORMATS = {
    "qwen3": _THINK_OR_CALL,
    "deepseek_r1": replace(_THINK, is_open_by_default=True),
    "gemma4": ReasoningFormat(
        "<|channel>", "<channel|>", "thought\n", may_follow_content=True, call_opener="<|tool_call>"
    ),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", may_follow_content=True),
    "openai_gptoss": HARMONY,
    "muse_glimmer": MUSE,
    "deepseek_v3": _THINK,
    "kimi_k2": replace(_THINK, call_opener="<|tool_calls_section_begin|>"),
    "glm45": _THINK_OR_CALL,
    "glm47": _THINK_OR_CALL,
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    "granite_thinking_parser": _THINK_OR_CALL,
    "nemotron_v3": _THINK_OR_CALL,
    "olmo3": _THINK,
}
