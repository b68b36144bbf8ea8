"""The geometry of the page's plots. The template draws it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from graft.commands.compare.comparison import Comparison, PromptResult
from graft.commands.compare.rankings import RankComparison
from graft.commands.compare.statistics import roc_curve
from graft.commands.screen import quoted

Point = tuple[float, float]

_BINS_PER_DECADE = 4
_SMALLEST_KL = 1e-6
_SMALLEST_DISTANCE = 1e-9
_MAX_DOTS = 3000


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[tuple[float, str]]  # from the lowest value shown to the highest

    @classmethod
    def covering(cls, title: str, low: float, high: float, min_step: float = 0) -> "Axis":
        """With about five round ticks."""
        rough = max((high - low) / 5, min_step) or 1
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step)
        values = [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]
        return cls(title, [(value, f"{value:g}") for value in values])

    def share(self, value: float) -> float:
        low, high = self.ticks[0][0], self.ticks[-1][0]
        return (value - low) / (high - low)


@dataclass(frozen=True)
class Plot:
    """One plot. Coordinates are in axis units, a style is a CSS class, and a tip is a tooltip."""

    title: str
    caption: str
    x: Axis
    y: Axis
    bars: list[tuple[float, float, float]] = field(default_factory=list)  # left, right, height
    lines: list[tuple[str, list[Point]]] = field(default_factory=list)  # style, points
    dots: list[tuple[str, Point, str]] = field(default_factory=list)  # style, position, tip
    legend: list[tuple[str, str]] = field(default_factory=list)  # style, text


def plots_of(result: Comparison) -> list[Plot]:
    kls = [prompt.kl for prompt in result.prompts]
    plots = [_histogram("KL by prompt", "KL, nats a token", kls, _SMALLEST_KL)]
    if result.labels:
        plots.append(_odds_scatter(result))
    elif result.task == "generate":
        plots.append(_agreement_curve(result.prompts))
    if result.auroc and len(result.labels) == 2:
        plots.append(_roc(result, result.auroc.a.value, result.auroc.b.value))
    return plots


def rank_plots_of(result: RankComparison) -> list[Plot]:
    plots = []
    if distances := [1 - one.cosine for one in result.prompts if one.cosine is not None]:
        plots.append(_histogram("Distance by prompt", "1 - cosine", distances, _SMALLEST_DISTANCE))
    if changes := [one.score_change for one in result.prompts if one.score_change is not None]:
        title = "Change of score by prompt"
        plots.append(_histogram(title, "Largest change", changes, _SMALLEST_DISTANCE))
    return [*plots, _rank_curve(result)]


def _rank_curve(result: RankComparison) -> Plot:
    ranks = np.array([prompt.ranks_in_b[0] for prompt in result.prompts])
    depths = range(1, max(result.top_k, 2) + 1)
    return Plot(
        "Where B puts A's first choice",
        "If the curve soon reaches the top, the two sides only swap close candidates.",
        Axis.covering("Rank in B", 1, depths[-1], min_step=1),
        Axis.covering("Prompts at or above it, %", 0, 100),
        lines=[("a", [(float(n), 100 * float(np.mean(ranks <= n))) for n in depths])],
    )


def _histogram(title: str, measure: str, values: Sequence[float], smallest: float) -> Plot:
    exponents = [math.log10(max(value, smallest)) for value in values]
    counts = Counter(math.floor(exponent * _BINS_PER_DECADE) for exponent in exponents)
    decades = range(math.floor(min(exponents)), math.floor(max(exponents)) + 2)
    return Plot(
        title,
        "A long tail to the right means that a few prompts bear the damage."
        + " The first bar also holds all lower values." * (min(values) < smallest),
        Axis(measure, [(d, f"{10.0**d:g}" if d > -4 else f"1e{d}") for d in decades]),
        Axis.covering("Prompts", 0, max(counts.values()), min_step=1),
        bars=[(i / _BINS_PER_DECADE, (i + 1) / _BINS_PER_DECADE, n) for i, n in counts.items()],
    )


def _agreement_curve(prompts: Sequence[PromptResult]) -> Plot:
    longest = max(prompt.num_positions for prompt in prompts)
    partings = [p.num_positions for p in prompts if p.num_agreeing < p.num_positions]
    same = [100 - 100 * sum(at <= n for at in partings) / len(prompts) for n in range(longest + 1)]
    return Plot(
        "How long the replies agree",
        "One different token sends a greedy reply elsewhere, even where it was a near tie.",
        Axis.covering("Tokens of the reply", 0, longest, min_step=1),
        Axis.covering("Replies still the same, %", 0, 100),
        lines=[("a", [(float(n), share) for n, share in enumerate(same)])],
    )


def _odds_scatter(result: Comparison) -> Plot:
    is_binary = len(result.labels) == 2

    def place(prompt: PromptResult) -> Point:
        a, b = prompt.a.log_odds or [], prompt.b.log_odds or []
        label = 1 if is_binary else int(np.argmax(a))
        return a[label], b[label]

    stride = math.ceil(len(result.prompts) / _MAX_DOTS)
    shown = sorted(result.prompts[::stride], key=lambda prompt: prompt.is_flipped)
    dots = [
        ("b" if p.is_flipped else "a", place(p), f"#{p.number} {quoted(p.prompt)}") for p in shown
    ]
    values = [value for _, point, _ in dots for value in point]
    x, y = (Axis.covering(f"Log-odds under {side}", min(values), max(values)) for side in "AB")
    subject = quoted(result.labels[1]) if is_binary else "the label that A picks"
    return Plot(
        "Confidence on each side",
        f"Log-odds of {subject}. Each dot is a prompt{f', one in {stride}' * (stride > 1)}. On "
        "the diagonal, B changed nothing.",
        x,
        y,
        lines=[("guide", [(end, end) for end, _ in (x.ticks[0], x.ticks[-1])])],
        dots=dots,
        legend=[("a", "Same label"), ("b", "Flipped")],
    )


def _roc(result: Comparison, area_a: float, area_b: float) -> Plot:
    is_positive = np.array([prompt.true_label == result.labels[1] for prompt in result.prompts])

    def curve(odds_of: Callable[[PromptResult], list[float] | None]) -> list[Point]:
        return roc_curve(np.array(list(map(odds_of, result.prompts)))[:, 1], is_positive)

    return Plot(
        "ROC",
        f"With {quoted(result.labels[1])} as the positive label. The diagonal is chance.",
        Axis.covering("False positive rate", 0, 1),
        Axis.covering("True positive rate", 0, 1),
        lines=[
            ("guide", [(0, 0), (1, 1)]),
            ("a", curve(lambda prompt: prompt.a.log_odds)),
            ("b", curve(lambda prompt: prompt.b.log_odds)),
        ],
        legend=[("a", f"A, {area_a:.3f}"), ("b", f"B, {area_b:.3f}")],
    )
