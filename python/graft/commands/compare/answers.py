"""The inputs and outputs of a set-up: one side of a comparison, a checkpoint or a server."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from graft.commands.compare.prompts import Example


@dataclass(frozen=True)
class Position:
    """The likeliest next tokens, best first. Tokens are bytes, since servers return no ids."""

    tokens: tuple[bytes, ...]
    logprobs: NDArray[np.float64]

    @classmethod
    def of(cls, candidates: Iterable[tuple[bytes, float]]) -> "Position":
        """If two tokens have the same bytes the likelier is kept, as in a server's reply."""
        best: dict[bytes, float] = {}
        for token, logprob in sorted(candidates, key=lambda candidate: -candidate[1]):
            best.setdefault(token, logprob)
        return cls(tuple(best), np.array(list(best.values())))

    def by_token(self) -> dict[bytes, float]:
        return dict(zip(self.tokens, self.logprobs.tolist(), strict=True))


@dataclass(frozen=True)
class Answer:
    positions: list[Position]  # of a greedy reply; at least one
    # The logprob of each label as the first token. None if a server did not list the label.
    label_logprobs: list[float | None]
    num_prompt_tokens: int | None

    @property
    def text(self) -> str:
        return b"".join(position.tokens[0] for position in self.positions).decode(errors="replace")


@dataclass(frozen=True)
class Question:
    examples: Sequence[Example]
    labels: Sequence[str]
    max_tokens: int
    top_k: int


class SetUp(Protocol):
    description: str
    head_labels: list[str]  # of an adapter's score head, once it has answered

    def answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        """Yields (example index, answer), in any order."""
