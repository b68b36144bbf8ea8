"""Runs two set-ups, one after the other, and measures how far their answers differ."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graft.commands.compare.answers import Answer, Position, Question, SetUp, collect
from graft.commands.compare.labels import Classes, Paired, true_labels
from graft.commands.compare.prompts import Example
from graft.commands.compare.statistics import Estimate, bootstrap
from graft.commands.divergence import kl_divergence
from graft.commands.screen import counted, quoted
from graft.errors import OptionError

# If the top-k tokens, or the labels, hold less probability than this, the report adds a warning.
_ENOUGH_LISTED = 0.9
_ENOUGH_ON_LABELS = 0.1


@dataclass(frozen=True)
class Reply:
    text: str
    label: str | None = None
    log_odds: list[float] | None = None  # of each label against the others

    @property
    def confidence(self) -> float:
        """The chosen label's probability, normalized over the labels."""
        return 1 / (1 + math.exp(-max(self.log_odds or [math.inf])))


@dataclass(frozen=True)
class PromptResult:
    number: int
    prompt: str
    # Positions are counted up to and including the first at which the replies diverge.
    num_positions: int
    num_agreeing: int
    kl: float  # the mean over those positions
    a: Reply
    b: Reply
    true_label: str | None = None

    @property
    def is_flipped(self) -> bool:
        return self.a.label != self.b.label


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    top_k: int
    num_positions: int
    listed_probability: float  # the mean probability mass of A's top-k tokens
    kl: Estimate
    top1_agreement: Estimate
    num_same_replies: int
    labels: list[str]
    num_flips: int | None
    accuracy: Paired | None
    auroc: Paired | None
    notes: list[str]
    prompts: list[PromptResult]
    label_share: float | None = None  # the labels' probability mass, on the side where it is lower
    task: str = "generate"

    def worst(self) -> list[PromptResult]:
        """The prompts with nonzero KL, highest first."""
        return sorted((p for p in self.prompts if p.kl > 0), key=lambda prompt: -prompt.kl)


def compare(a: SetUp, b: SetUp, question: Question) -> Comparison:
    if question.labels:
        true_labels(question.examples, question.labels)  # so that an invalid true label fails early
    if a.head_labels or b.head_labels:  # so that a mismatch fails early, too
        _require_same_labels(a, b)
    answers_a = collect("A", a.answer(question), len(question.examples))
    answers_b = collect("B", b.answer(question), len(question.examples))
    _require_same_labels(a, b)
    is_by_token = question.task == "token_classify"
    labels = [] if is_by_token else list(a.head_labels or question.labels)
    classes = Classes.of(labels, question.examples, answers_a, answers_b) if labels else None
    measure = _measure_tokens if is_by_token else _measure
    prompts = list(map(measure, question.examples, answers_a, answers_b))
    if classes:
        prompts = [_with_labels(prompt, classes, row) for row, prompt in enumerate(prompts)]

    counts = np.array([prompt.num_positions for prompt in prompts])

    def per_position(sums: Sequence[float]) -> Estimate:
        array = np.array(sums)
        return Estimate.of(bootstrap(lambda i: array[i].sum() / counts[i].sum(), len(prompts)))

    listed = [np.exp(at.logprobs).sum() for answer in answers_a for at in answer.positions]
    listed_probability = min(float(np.mean(listed)), 1.0)
    return Comparison(
        a=a.description,
        b=b.description,
        top_k=question.top_k,
        num_positions=int(counts.sum()),
        listed_probability=listed_probability,
        kl=per_position([prompt.kl * prompt.num_positions for prompt in prompts]),
        top1_agreement=per_position([prompt.num_agreeing for prompt in prompts]),
        num_same_replies=sum(prompt.num_agreeing == prompt.num_positions for prompt in prompts),
        labels=labels,
        num_flips=sum(prompt.is_flipped for prompt in prompts) if classes else None,
        accuracy=classes.accuracy() if classes else None,
        auroc=classes.auroc() if classes else None,
        notes=[
            *_notes(question, answers_a, answers_b, listed_probability),
            *_label_notes("A", answers_a),
            *_label_notes("B", answers_b),
        ],
        prompts=prompts,
        label_share=min(map(_share_on_labels, (answers_a, answers_b))) if classes else None,
        task=question.task,
    )


def _require_same_labels(a: SetUp, b: SetUp) -> None:
    if a.head_labels != b.head_labels:
        raise OptionError(
            f"A's score head has the labels {a.head_labels}, and B's {b.head_labels}. "
            "Give both sides the same classifier."
        )


def _measure(example: Example, a: Answer, b: Answer) -> PromptResult:
    def agree(pair: tuple[Position, Position]) -> bool:
        return pair[0].tokens[0] == pair[1].tokens[0]

    pairs = list(zip(a.positions, b.positions, strict=False))
    num_agreeing = len(list(itertools.takewhile(agree, pairs)))
    kls = [kl_divergence(p.by_token(), q.by_token()) for p, q in pairs[: num_agreeing + 1]]
    mean, replies = float(np.mean(kls)), (Reply(a.text(b"")), Reply(b.text(b"")))
    return PromptResult(example.number, example.text, len(kls), num_agreeing, mean, *replies)


def _measure_tokens(example: Example, a: Answer, b: Answer) -> PromptResult:
    """A token's label does not depend on the earlier ones, so every position counts."""
    if len(a.positions) != len(b.positions):
        raise OptionError(
            f"{example.where}: is {len(a.positions)} tokens to A and {len(b.positions)} to B, so "
            "their labels cannot be paired. Give both sides the same tokenizer."
        )
    pairs = list(zip(a.positions, b.positions, strict=True))
    num_agreeing = sum(p.tokens[0] == q.tokens[0] for p, q in pairs)
    mean = float(np.mean([kl_divergence(p.by_token(), q.by_token()) for p, q in pairs]))
    replies = Reply(a.text(b" ")), Reply(b.text(b" "))
    return PromptResult(example.number, example.text, len(pairs), num_agreeing, mean, *replies)


def _with_labels(prompt: PromptResult, classes: Classes, row: int) -> PromptResult:
    a, b = (
        Reply(reply.text, classes.names[odds[row].argmax()], odds[row].tolist())
        for reply, odds in ((prompt.a, classes.odds_a), (prompt.b, classes.odds_b))
    )
    truth = None if classes.truths is None else classes.names[classes.truths[row]]
    return dataclasses.replace(prompt, a=a, b=b, true_label=truth)


def _notes(question: Question, a: list[Answer], b: list[Answer], listed: float) -> Iterator[str]:
    lengths = [(x.num_prompt_tokens, y.num_prompt_tokens) for x, y in zip(a, b, strict=True)]
    if unequal := [i for i, pair in enumerate(lengths) if all(pair) and pair[0] != pair[1]]:
        in_a, in_b = lengths[unequal[0]]
        yield (
            f"The two sides read {counted(len(unequal), 'prompt')} differently: "
            f"{question.examples[unequal[0]].where} is {in_a} tokens to A and {in_b} to B. Check "
            "their tokenizers and chat templates before you blame the weights."
        )
    if listed < _ENOUGH_LISTED:
        yield (
            f"The {question.top_k} likeliest tokens hold only {listed:.0%} of A's probability, so "
            "the true KL may be much higher. Raise --top-k."
        )
    has_truths = any(example.label is not None for example in question.examples)
    if has_truths and question.task == "generate" and not question.labels:
        yield "The prompts have true labels. Name the label tokens with --labels to get AUROC."


def _share_on_labels(answers: list[Answer]) -> float:
    known = [[x for x in answer.label_logprobs if x is not None] for answer in answers]
    return float(np.mean([np.exp(logprobs).sum() for logprobs in known]))


def _label_notes(side: str, answers: list[Answer]) -> Iterator[str]:
    if not answers[0].label_logprobs:
        return
    if num_unlisted := sum(None in answer.label_logprobs for answer in answers):
        yield (
            f"{side} did not list every label for {counted(num_unlisted, 'prompt')}. Such a label "
            "was taken as likely as the last token listed. Raise --top-k."
        )
    if (share := _share_on_labels(answers)) < _ENOUGH_ON_LABELS:
        first = answers[0].positions[0].tokens[0].decode(errors="replace")
        yield (
            f"{side} gives the labels only {share:.1%} of its probability, and answers "
            f"the first prompt with {quoted(first)}. Check --labels, with their leading spaces."
        )
