"""Statistics over prompts, with bootstrap confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
Statistic = Callable[[Indexes], float]  # takes prompt indexes; NaN if undefined for them

_NUM_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Floats) -> "Estimate":
        """`values` is the result of bootstrap()."""
        low, high = np.nanpercentile(values[1:], [2.5, 97.5])
        return cls(float(values[0]), float(low), float(high))

    def shown(self, form: str) -> str:
        return f"{self.value:{form}} ({self.interval(form)})"

    def interval(self, form: str) -> str:
        return f"{self.low:{form}} to {self.high:{form}}"


def bootstrap(statistic: Statistic, num_prompts: int) -> Floats:
    """The statistic on all prompts, then on each resample. Every call uses the same resamples."""
    generator = np.random.default_rng(0)
    draws = (generator.integers(num_prompts, size=num_prompts) for _ in range(_NUM_RESAMPLES))
    return np.array([statistic(np.arange(num_prompts)), *map(statistic, draws)])


def log_odds(logprobs: Floats) -> Floats:
    """Each label's log-odds against the others, [prompts, labels].

    Unlike probabilities, log-odds do not saturate into ties.
    """
    others = [np.delete(logprobs, label, axis=1) for label in range(logprobs.shape[1])]
    totals: Floats = np.stack([np.logaddexp.reduce(rest, axis=1) for rest in others], axis=1)
    return logprobs - totals


def auroc(scores: Floats, truths: Indexes) -> float:
    """One-vs-rest AUROC, averaged over the labels that occur."""
    labels = set(truths.tolist())
    if len(labels) < 2:
        return float("nan")
    return sum(_area(scores[:, label], truths == label) for label in labels) / len(labels)


def roc_curve(scores: Floats, is_positive: NDArray[np.bool_]) -> list[tuple[float, float]]:
    """The rates of false and true positives at each threshold."""
    thresholds = np.unique(scores)[::-1]
    groups = [np.sort(scores[~is_positive]), np.sort(scores[is_positive])]
    false, true = (1 - np.searchsorted(group, thresholds) / len(group) for group in groups)
    return [(0.0, 0.0), *zip(false.tolist(), true.tolist(), strict=True)]


def _area(scores: Floats, is_positive: NDArray[np.bool_]) -> float:
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return int((below + not_above).sum()) / (2 * len(positives) * len(negatives))
