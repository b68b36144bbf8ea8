"""Compares two set-ups as classifiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graft.commands.compare.answers import Answer
from graft.commands.compare.prompts import Example
from graft.commands.compare.statistics import Estimate, Floats, Indexes, auroc, bootstrap, log_odds
from graft.errors import OptionError, brief


@dataclass(frozen=True)
class Paired:
    a: Estimate
    b: Estimate
    change: Estimate  # B minus A, on the same bootstrap resamples


@dataclass(frozen=True)
class Classes:
    """Both sides' label scores and the true labels. Each array has a row for each prompt."""

    names: Sequence[str]
    odds_a: Floats  # the log-odds of each label against the others
    odds_b: Floats
    truths: Indexes | None

    @classmethod
    def of(
        cls, names: Sequence[str], examples: Sequence[Example], a: list[Answer], b: list[Answer]
    ) -> "Classes":
        return cls(names, _odds_of(a), _odds_of(b), true_labels(examples, names))

    def accuracy(self) -> Paired | None:
        return self._paired(lambda odds, truths: float(np.mean(odds.argmax(axis=1) == truths)))

    def auroc(self) -> Paired | None:
        return self._paired(auroc)

    def _paired(self, measure: Callable[[Floats, Indexes], float]) -> Paired | None:
        truths = self.truths
        if truths is None or np.isnan(measure(self.odds_a, truths)):
            return None

        def resampled(odds: Floats) -> Floats:
            return bootstrap(lambda rows: measure(odds[rows], truths[rows]), len(truths))

        a, b = resampled(self.odds_a), resampled(self.odds_b)
        return Paired(Estimate.of(a), Estimate.of(b), Estimate.of(b - a))


def true_labels(examples: Sequence[Example], names: Sequence[str]) -> Indexes | None:
    """Each example's true label as an index into `names`, or None if the file has no labels.

    A file gives either all labels by name or all by zero-based index.
    """
    if all(example.label is None for example in examples):
        return None
    exact = {repr(name): index for index, name in enumerate(names)}
    loose = {_loosely(name): index for index, name in enumerate(names)}
    places = {str(index): index for index in range(len(names))}
    if len(names) == 2:
        places |= {"false": 0, "true": 1}
    by_name = [exact.get(repr(e.label), loose.get(_loosely(e.label))) for e in examples]
    by_place = [places.get(_loosely(example.label)) for example in examples]
    better = min(by_name, by_place, key=lambda found: found.count(None))
    if None in better:
        example = examples[better.index(None)]
        cause = "is missing" if example.label is None else f"is {brief(example.label)}"
        raise OptionError(
            f"{example.where}: the true label {cause}. Give every prompt one of "
            f"{brief(list(names))}, or give every prompt a number from 0 to {len(names) - 1}."
        )
    return np.array(better)


def _loosely(label: object) -> str:
    is_whole = isinstance(label, float) and label.is_integer()
    return "\0" if label is None else str(label).removesuffix(".0" * is_whole).strip().casefold()


def _odds_of(answers: list[Answer]) -> Floats:
    """The labels' log-odds. A label that a server did not list gets the lowest listed logprob."""
    rows = [
        [a.positions[0].logprobs[-1] if known is None else known for known in a.label_logprobs]
        for a in answers
    ]
    return log_odds(np.array(rows))
