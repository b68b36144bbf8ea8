"""The inputs and outputs of a set-up: one side of a comparison, a checkpoint or a server."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from graft.commands.compare.prompts import Example

_Result = TypeVar("_Result")

LABEL_TASKS = ("classify", "token_classify")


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
    positions: list[Position]  # of a greedy reply, or of each token's labels; at least one
    # The logprob of each label as the first token. None if a server did not list the label.
    label_logprobs: list[float | None]
    num_prompt_tokens: int | None

    @classmethod
    def of_logits(
        cls, logits: NDArray[np.float64], labels: Sequence[str], num_prompt_tokens: int | None
    ) -> "Answer":
        """Takes a head's logits: [labels], or [tokens, labels]. A single one is a sigmoid's."""
        rows = np.atleast_2d(logits)
        if rows.shape[1] == 1:
            rows = np.hstack([np.zeros_like(rows), rows])
        logprobs = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)).tolist()
        names = [label.encode(errors="replace") for label in labels]
        positions = [Position.of(zip(names, row, strict=True)) for row in logprobs]
        return cls(positions, logprobs[0] if logits.ndim == 1 else [], num_prompt_tokens)

    def text(self, separator: bytes) -> str:
        return separator.join(at.tokens[0] for at in self.positions).decode(errors="replace")


@dataclass(frozen=True)
class Question:
    examples: Sequence[Example]
    labels: Sequence[str]
    max_tokens: int
    top_k: int
    task: str = "generate"  # or embed, rerank, or one of LABEL_TASKS
    truncates: bool = False


class SetUp(Protocol):
    description: str
    task: str | None  # the one that it is for, if that is known
    head_labels: list[str]  # of a score head; a server may know them only once it has answered

    def answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        """Yields (example index, answer), in any order."""

    def values(self, question: Question) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Likewise yields each example's embedding, or to rerank, its documents' scores."""


def label_names(names: Sequence[str]) -> list[str]:
    """Numbers the labels that have no name, and the two outcomes of a head with one label."""
    return [name or str(index) for index, name in enumerate(["", ""] if len(names) == 1 else names)]


def collect(side: str, results: Iterator[tuple[int, _Result]], total: int) -> list[_Result]:
    pause = 0.1 if sys.stderr.isatty() else 30  # a log keeps every update
    by_index = dict(tqdm(results, side, total, leave=False, unit="prompt", mininterval=pause))
    return [by_index[index] for index in range(total)]
