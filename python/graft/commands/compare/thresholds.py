"""Limits that make a comparison pass or fail."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from graft.commands.compare.comparison import Comparison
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
        return f"{self.figure} is {self.value:.4g}, which {verb} {self.flag} {self.limit:g}."


def _share_of_flips(result: Comparison) -> float | None:
    return None if result.num_flips is None else result.num_flips / len(result.prompts)


def _drop_in_auroc(result: Comparison) -> float | None:
    return None if result.auroc is None else result.auroc.a.value - result.auroc.b.value


_FIGURES: dict[str, tuple[str, Callable[[Comparison], float | None]]] = {
    "--max-kl": ("KL", lambda result: result.kl.value),
    "--min-top1": ("Top-1 agreement", lambda result: result.top1_agreement.value),
    "--max-flips": ("The share of flips", _share_of_flips),
    "--max-auroc-drop": ("The drop in AUROC", _drop_in_auroc),
}
_OF_LABELS = ("--max-flips", "--max-auroc-drop")
_LEAST_ON_LABELS = 0.01


def apply_gates(result: Comparison, limits: Mapping[str, float]) -> list[Gate]:
    """`limits` maps each flag to its threshold."""
    gates = []
    for flag, limit in limits.items():
        figure, measure = _FIGURES[flag]
        value = measure(result)
        if value is None:
            raise OptionError(
                f"{flag} has nothing to measure. Flips need --labels, and AUROC also needs true "
                "labels of two kinds in the prompts."
            )
        passed = value >= limit if flag.startswith("--min") else value <= limit
        gates.append(Gate(flag, figure, value, limit, passed))
    # If the model gives the labels almost no probability, flips are noise, so the label gates fail.
    share = result.label_share
    if share is not None and share < _LEAST_ON_LABELS:
        gates += [
            Gate(f"the floor of {flag},", "The labels' probability", share, _LEAST_ON_LABELS, False)
            for flag in limits
            if flag in _OF_LABELS
        ]
    return gates
