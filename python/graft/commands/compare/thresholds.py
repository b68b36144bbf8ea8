"""Limits that make a comparison pass or fail."""

from collections.abc import Mapping
from dataclasses import dataclass

from graft.commands.compare.comparison import Comparison
from graft.commands.compare.rankings import RankComparison
from graft.errors import OptionError


@dataclass(frozen=True)
class Gate:
    flag: str
    figure: str
    value: float
    limit: float
    passed: bool

    def __str__(self) -> str:
        verb = "meets" if self.passed else "misses"
        digits = 7 if self.flag == "--min-cosine" else 4
        limit = f"{self.flag} {self.limit:.{max(digits, 6)}g}"
        return f"{self.figure} is {self.value:.{digits}g}, which {verb} {limit}."


_OF_LABELS = ("--max-flips", "--max-auroc-drop")
_LEAST_ON_LABELS = 0.01
_LABELS_NEEDED = (
    "Flips need --labels or a classifier, and AUROC also needs true labels of two kinds in the "
    "prompts."
)
_NEEDS = {
    "--max-kl": "It needs generated text or labels.",
    "--min-cosine": "It needs embeddings of the same size.",
    "--min-overlap": "It needs embeddings, or queries with documents.",
    "--max-score-change": "It needs queries with documents.",
} | dict.fromkeys(_OF_LABELS, _LABELS_NEEDED)


def _figures(result: Comparison | RankComparison) -> dict[str, tuple[str, float | None]]:
    """By flag, the figure's name and its value."""
    top1 = {"--min-top1": ("Top-1 agreement", result.top1_agreement.value)}
    if isinstance(result, RankComparison):
        return {
            **top1,
            "--min-cosine": ("The lowest cosine", result.min_cosine),
            "--min-overlap": (f"Top-{result.top_k} overlap", result.overlap.value),
            "--max-score-change": ("The largest change of a score", result.max_score_change),
        }
    flips = None if result.num_flips is None else result.num_flips / len(result.prompts)
    drop = None if result.auroc is None else result.auroc.a.value - result.auroc.b.value
    return {
        **top1,
        "--max-kl": ("KL", result.kl.value),
        "--max-flips": ("The share of flips", flips),
        "--max-auroc-drop": ("The drop in AUROC", drop),
    }


def apply_gates(result: Comparison | RankComparison, limits: Mapping[str, float]) -> list[Gate]:
    """`limits` maps each flag to its threshold."""
    gates, figures = [], _figures(result)
    for flag, limit in limits.items():
        figure, value = figures.get(flag, ("", None))
        if value is None:
            raise OptionError(f"{flag} has nothing to measure. {_NEEDS[flag]}")
        passed = value >= limit if flag.startswith("--min") else value <= limit
        gates.append(Gate(flag, figure, value, limit, passed))
    # If the model gives the labels almost no probability, flips are noise, so the label gates fail.
    share = result.label_share if isinstance(result, Comparison) else None
    if share is not None and share < _LEAST_ON_LABELS:
        gates += [
            Gate(f"the floor of {flag},", "The labels' probability", share, _LEAST_ON_LABELS, False)
            for flag in limits
            if flag in _OF_LABELS
        ]
    return gates
