"""The constraint state that all choices of a request share."""

from collections.abc import Iterable

from llguidance import LLMatcher

from graft import _core
from graft.errors import InvalidRequestError
from graft.parsers import ReasoningFormat
from graft.parsers.reasoning_formats import MessageFormat, Phase
from graft.structured.compiler import Compiled, compile_constraint
from graft.structured.params import StructuredOutputsParams
from graft.structured.preamble import Preamble
from graft.structured.thinking import Thinking
from graft.text.tokenizer import Tokenizer


class Rules:
    """A request's grammar, thinking budget and token sets.

    The constructor starts compiling the grammar. A token set is an integer with one bit per token
    id.
    """

    def __init__(
        self,
        structure: StructuredOutputsParams | None,
        sampling: _core.SamplingParams,
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        eos_token_ids: Iterable[int],
        min_tokens: int,
        reasoning: ReasoningFormat | None,
        thinking_token_budget: int | None,
    ) -> None:
        self.param = structure.param if structure else "thinking_token_budget"
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.min_tokens = min_tokens
        self._budget = thinking_token_budget
        self.reasoning = reasoning
        self._headers = structure.headers if structure else ()
        if self._budget is not None and not self.reasoning:
            raise InvalidRequestError(
                "thinking_token_budget needs to know where reasoning ends. Set --reasoning-parser.",
                "thinking_token_budget",
            )

        listed = [self.tokenizer.eos_token_id, *eos_token_ids]
        eos = [i for i in listed if i is not None and i < self.vocab_size]
        self.eos = self._set(eos)
        self.ends = self.eos | self._set(sampling.stop_token_ids)
        self.everything = (1 << self.vocab_size) - 1
        banned = self._set(word[0] for word in sampling.bad_words if len(word) == 1)
        self.allowed = (self._set(sampling.allowed_token_ids) or self.everything) & ~banned

        self.grammar: Compiled | None = None
        if structure and not eos:
            raise InvalidRequestError(self.failure("the model has no end token"), self.param)
        if structure:
            constraint = structure.constraint
            self.grammar = compile_constraint(constraint, self.tokenizer, self.vocab_size, eos)

    def matcher(self) -> LLMatcher:
        """Waits until the grammar is compiled. The result is shared, so advance only a copy."""
        assert self.grammar
        result = self.grammar.result()
        if isinstance(result, str):
            raise InvalidRequestError(self.failure(result), self.param)
        return result

    def new_preamble(self, phase: Phase) -> Preamble | None:
        """Takes the place of Thinking where a grammar constrains one message of a series."""
        if not self.grammar or not isinstance(self.reasoning, MessageFormat):
            return None
        if phase == "closed" and not self._headers:
            return None
        return Preamble(self.reasoning, phase, self.tokenizer, self._budget, self._headers)

    def new_thinking(self, phase: Phase) -> Thinking | None:
        if not self.reasoning or phase == "closed":
            return None
        return Thinking(
            self.reasoning,
            phase,
            self.tokenizer,
            self._budget,
            has_grammar=self.grammar is not None,
        )

    def failure(self, cause: str) -> str:
        return f"{self.param} cannot be enforced: {cause}."

    def _set(self, token_ids: Iterable[int]) -> int:
        bits = bytearray(-(-self.vocab_size // 8))
        for token_id in token_ids:
            if token_id < self.vocab_size:
                bits[token_id // 8] |= 1 << token_id % 8
        return int.from_bytes(bits, "little")
