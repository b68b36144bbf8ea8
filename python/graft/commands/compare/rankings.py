"""Measures how differently two set-ups rank: a text's neighbours, or a query's documents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graft.commands.compare.answers import Question, SetUp, collect
from graft.commands.compare.prompts import Example
from graft.commands.compare.statistics import Estimate, Floats, Indexes, bootstrap
from graft.commands.similarity import cosines, unit_rows
from graft.errors import OptionError

# Cosines are rounded, so that copies of a text tie whatever the order of the sums.
_DECIMALS = 12
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Ranking:
    """One prompt's candidates, which are the other prompts or its documents."""

    number: int
    prompt: str
    a: str  # the candidate that A puts first
    b: str
    ranks_in_b: list[int]  # of A's first candidates, from 1; tied ones share a rank
    overlap: float  # the share of those that are among as many of B's first
    rank_change: float  # their mean change of rank
    cosine: float | None  # of A's embedding and B's
    score_change: float | None  # the largest among its documents

    @property
    def keeps_first(self) -> bool:
        return self.ranks_in_b[0] == 1


@dataclass(frozen=True)
class RankComparison:
    a: str
    b: str
    task: str  # embed or rerank
    top_k: int  # the most candidates that were followed for a prompt
    cosine: Estimate | None
    min_cosine: float | None
    max_score_change: float | None
    top1_agreement: Estimate
    overlap: Estimate
    rank_change: Estimate
    notes: list[str]
    prompts: list[Ranking]

    def worst(self) -> list[Ranking]:
        """The prompts that differ at all, by change of rank and then of value."""

        def harm(prompt: Ranking) -> tuple[float, float]:
            distance = 0 if prompt.cosine is None else 1 - prompt.cosine
            return prompt.rank_change, prompt.score_change or distance

        return sorted((one for one in self.prompts if any(harm(one))), key=harm, reverse=True)


def compare_rankings(a: SetUp, b: SetUp, question: Question) -> RankComparison:
    examples, notes = question.examples, []
    _check(question)
    in_a = collect("A", a.values(question), len(examples))
    in_b = collect("B", b.values(question), len(examples))
    if question.task == "rerank":
        prompts = [
            _ranking(example, example.documents, x, y, question.top_k)
            for example, x, y in zip(examples, in_a, in_b, strict=True)
        ]
    else:
        prompts = list(_neighbours(question, np.array(in_a), np.array(in_b)))
        if len(in_a[0]) != len(in_b[0]):
            notes.append(
                f"A's embeddings have {len(in_a[0])} values and B's {len(in_b[0])}, so only "
                "their ranks can be compared."
            )

    def mean(values: Sequence[float]) -> Estimate:
        array = np.array(values)
        return Estimate.of(bootstrap(lambda rows: array[rows].mean(), len(array)))

    each_cosine = [one.cosine for one in prompts if one.cosine is not None]
    changes = (one.score_change for one in prompts if one.score_change is not None)
    return RankComparison(
        a=a.description,
        b=b.description,
        task=question.task,
        top_k=max(len(one.ranks_in_b) for one in prompts),
        cosine=mean(each_cosine) if each_cosine else None,
        min_cosine=min(each_cosine, default=None),
        max_score_change=max(changes, default=None),
        top1_agreement=mean([one.keeps_first for one in prompts]),
        overlap=mean([one.overlap for one in prompts]),
        rank_change=mean([one.rank_change for one in prompts]),
        notes=notes,
        prompts=prompts,
    )


def _check(question: Question) -> None:
    if question.task == "embed" and len(question.examples) < 2:
        raise OptionError("Ranking a text's neighbours takes two or more prompts. Give more.")
    for example in question.examples if question.task == "rerank" else ():
        if not (example.documents and example.prompt and isinstance(example.prompt, str)):
            raise OptionError(
                f"{example.where}: has no query and documents to rerank. Write each line as "
                '{"query": "...", "documents": ["...", "..."]}.'
            )


def _neighbours(question: Question, a: Floats, b: Floats) -> Iterator[Ranking]:
    texts = [example.text for example in question.examples]
    each_cosine = cosines(a, b).tolist() if a.shape == b.shape else [None] * len(texts)
    units = unit_rows(a), unit_rows(b)
    for start in range(0, len(texts), _BLOCK_ROWS):
        blocks = ((one[start : start + _BLOCK_ROWS] @ one.T).round(_DECIMALS) for one in units)
        for index, (x, y) in enumerate(zip(*blocks, strict=True), start):
            others = texts[:index] + texts[index + 1 :]
            scores = np.delete(x, index), np.delete(y, index)
            ranking = _ranking(question.examples[index], others, *scores, question.top_k)
            yield replace(ranking, cosine=each_cosine[index], score_change=None)


def _ranking(
    example: Example,
    candidates: Sequence[str],
    a: Floats,
    b: Floats,
    top_k: int,
) -> Ranking:
    # If most candidates counted as first, the overlap could not fall.
    count = max(min(top_k, len(candidates) // 2), 1)
    first = np.argpartition(-a, count - 1)[:count]
    first = first[np.lexsort((first, -a[first]))]

    def ranks(scores: Floats) -> Indexes:
        found: Indexes = 1 + (scores > scores[first, None]).sum(axis=1)
        return found

    in_a, in_b = ranks(a), ranks(b)
    return Ranking(
        number=example.number,
        prompt=example.text,
        a=candidates[first[0]],
        b=candidates[first[0] if in_b[0] == 1 else int(b.argmax())],
        ranks_in_b=in_b.tolist(),
        overlap=float(np.mean(in_b <= count)),
        rank_change=float(np.abs(in_b - in_a).mean()),
        cosine=None,
        score_change=float(np.abs(a - b).max()),
    )
