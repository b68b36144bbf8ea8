"""Tracks a choice's reasoning, which grammars do not constrain and a token budget can end."""

from graft.parsers import ReasoningFormat
from graft.parsers.reasoning_formats import Phase
from graft.text.tokenizer import Tokenizer


class Thinking:
    """The reasoning phase and remaining budget of one choice.

    With `has_grammar`, only the start marker's first token opens the reasoning, and only the end
    marker (not a tool call) closes it.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat,
        phase: Phase,
        tokenizer: Tokenizer,
        budget: int | None,
        *,
        has_grammar: bool,
    ) -> None:
        self.phase = phase
        self._tokenizer = tokenizer
        self._budget = budget
        self._has_grammar = has_grammar
        self._start = reasoning.start.lstrip().encode()
        ends = [reasoning.end, None if has_grammar else reasoning.call_opener]
        self._ends = [end.encode() for end in ends if end]
        self._start_ids = tokenizer.encode_within_text(reasoning.start)
        self._end_ids = tokenizer.encode_within_text(reasoning.end)
        self._forced: list[int] = []  # the remaining tokens of a multi-token marker
        self._recent = b""

    @property
    def opening_token(self) -> int:
        return self._start_ids[0]

    def forced_token(self) -> int | None:
        if not self._forced and self.phase == "open" and self._budget == 0:
            self._forced = list(self._end_ids)
        return self._forced[0] if self._forced else None

    def push(self, token_id: int) -> bytes | None:
        """None if the token is part of the reasoning; otherwise what it adds to the answer."""
        data = self._tokenizer.token_bytes(token_id)
        if self._forced:
            del self._forced[0]
        elif self.phase == "open" and self._budget:
            self._budget -= 1
        self._recent += data
        if self.phase == "undecided":
            self.phase = self._phase_after_first(token_id)
            return data if self.phase == "closed" else None
        for end in self._ends:
            if end in self._recent:
                self.phase = "closed"
                return self._recent.partition(end)[2].lstrip()
        self._recent = self._recent[-max(map(len, self._ends)) :]
        return None

    def _phase_after_first(self, token_id: int) -> Phase:
        if self._has_grammar:
            if token_id != self.opening_token:
                return "closed"
            self._forced = self._start_ids[1:]
            return "open"
        text = self._recent.lstrip()
        if text.startswith(self._start):
            return "open"
        return "undecided" if self._start.startswith(text) else "closed"
