"""Computes the token mask for each step of one choice."""

import time
from collections.abc import Sequence

from llguidance import LLMatcher

from graft.parsers.reasoning_formats import Phase
from graft.structured.compiler import brief_cause
from graft.structured.lark import GrammarError
from graft.structured.rules import Rules
from graft.structured.thinking import Thinking

# CPU time. A typical mask takes under a millisecond, and all requests share a few threads.
_MAX_MASK_SECONDS = 1


class Guide:
    """The grammar and reasoning state of one choice.

    Not thread-safe. A mask depends only on the choice's own tokens.
    """

    def __init__(self, rules: Rules, phase: Phase) -> None:
        """`phase` is the state of the reasoning at the end of the prompt."""
        self.rules = rules
        self._preamble = rules.new_preamble(phase)
        self._thinking = None if self._preamble else rules.new_thinking(phase)
        self._matcher: LLMatcher | None = None
        self._num_tokens = 0
        self._has_ended = False  # with ignore_eos, a choice continues after its end token

    def mask_after(self, token_ids: Sequence[int]) -> bytes:
        """Consumes `token_ids` and returns the next token's bitmask, in the engine's layout.

        The mask is empty if no later token is constrained.
        """
        rules, started = self.rules, time.thread_time()
        if rules.grammar and not self._matcher:
            self._matcher = rules.matcher().deep_copy()
        for token_id in token_ids:
            self._push(token_id)
        if not self._matcher and not self._open_thinking():
            return b""
        tokens = self._next_tokens()
        if self._matcher and self._matcher.is_error():
            raise GrammarError(brief_cause(self._matcher.get_error()))
        if time.thread_time() - started > _MAX_MASK_SECONDS:
            raise GrammarError(f"one token took over {_MAX_MASK_SECONDS} second. Simplify it")
        if not tokens & rules.allowed:
            raise GrammarError("allowed_token_ids and bad_words leave no token that continues it")
        return tokens.to_bytes(4 * -(-rules.vocab_size // 32), "little")

    def _open_thinking(self) -> Thinking | None:
        return self._thinking if self._thinking and self._thinking.phase != "closed" else None

    def _push(self, token_id: int) -> None:
        self._num_tokens += 1
        token_ids = [token_id]
        if self._preamble:
            if (header := self._preamble.push(token_id)) is None:
                return
            self._preamble, token_ids = None, header
        elif thinking := self._open_thinking():
            was_open, answer = thinking.phase == "open", thinking.push(token_id)
            if answer is None:
                return
            if was_open:  # the end marker's last token may also hold the start of the answer
                token_ids = self.rules.tokenizer.encode_within_text(answer.decode(errors="ignore"))
        if self.rules.ends >> token_id & 1:
            self._has_ended = True
        elif self._matcher and token_ids:
            self._matcher.consume_tokens(token_ids)

    def _next_tokens(self) -> int:
        rules, thinking = self.rules, self._open_thinking()
        if self._preamble:
            listed = self._preamble.next_tokens()
            return sum(1 << i for i in listed) if listed else rules.everything & ~rules.eos
        if not thinking:
            return self._answer_tokens()
        if (forced := thinking.forced_token()) is not None:
            return 1 << forced
        if not self._matcher:
            return rules.everything
        if thinking.phase == "open":
            return rules.everything & ~rules.eos  # no EOS before the answer
        return self._answer_tokens() | 1 << thinking.opening_token

    def _answer_tokens(self) -> int:
        rules, matcher = self.rules, self._matcher
        assert matcher
        if self._has_ended:
            return rules.ends
        tokens = int.from_bytes(matcher.compute_bitmask(), "little")
        must_go_on = self._num_tokens < rules.min_tokens and tokens & rules.allowed & ~rules.ends
        if must_go_on:
            return tokens & ~rules.ends
        return tokens | rules.ends if matcher.is_accepting() else tokens
