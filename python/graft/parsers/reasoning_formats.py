"""How each model family delimits reasoning, keyed by vLLM's --reasoning-parser names."""

from dataclasses import dataclass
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
)


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    label: str = ""  # follows `start`, and is no part of the reasoning
    is_open_by_default: bool = False  # the model may leave out `start`
    may_follow_content: bool = False
    call_opener: str | None = None  # a complete tool call with this opener also ends reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        """Texts that must reach the parser even if they are special tokens."""
        return (self.start, self.end)

    def phase_after(self, prompt: str) -> Phase:
        """Whether the prompt leaves the reasoning open, closed, or for the model to decide.

        Only the model's current turn counts, since user messages and earlier turns may contain the
        markers too.
        """
        turn_start = max(prompt.rfind(marker) for marker in _TURN_STARTS)
        if turn_start < 0:  # unknown template: trust only a marker at the very end
            ending = prompt.rstrip().removesuffix(self.label.rstrip())
            turn = next((marker for marker in self.markers if ending.endswith(marker)), "")
        else:
            turn = prompt[turn_start:]
        opened, closed = turn.rfind(self.start), turn.rfind(self.end)
        if closed > opened:
            return "closed"
        return "open" if opened >= 0 or self.is_open_by_default else "undecided"


REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>", call_opener="<tool_call>"),
    "deepseek_r1": ReasoningFormat("<think>", "</think>", is_open_by_default=True),
    "gemma4": ReasoningFormat(
        "<|channel>", "<channel|>", "thought\n", may_follow_content=True, call_opener="<|tool_call>"
    ),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", may_follow_content=True),
}
