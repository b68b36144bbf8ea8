"""Collects the figures of each round, and presents them as Markdown and JSON."""

import os
import platform
import re
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from markdown_table import markdown_table
from workloads import BASE, METRICS, MIXED, Figures, Metric

GRAFT, PEER = "graft", "llama.cpp"
# A run counts as disturbed if other processes used more cores than this beside it.
MAX_OTHER_CORES = 0.15


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def ratio_cells(numerators: list[float], denominators: list[float]) -> list[str]:
    """Returns the median and the range of the ratios within each round."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=False)]
    return (
        [f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"] if ratios else ["", ""]
    )


class Report:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = {"machine": machine(), **settings}
        self.samples: dict[Metric, dict[str, list[float]]] = defaultdict(
            lambda: {GRAFT: [], PEER: []}
        )
        self.disturbed: list[str] = []

    def add(self, side: str, figures: Figures, other_cores: float) -> str:
        """Records one run, and returns a line that describes it."""
        for metric, value in figures.items():
            self.samples[metric][side].append(value)
        line = f"{side}: " + "; ".join(
            f"{m.title}: {number(v)} {m.unit}" for m, v in figures.items()
        )
        if other_cores > MAX_OTHER_CORES:
            line += f" (other processes used {other_cores:.2f} cores)"
            self.disturbed.append(line)
        return line

    def row(self, metric: Metric) -> list[str]:
        ours, theirs = self.samples[metric][GRAFT], self.samples[metric][PEER]
        medians = [number(median(values)) if values else "" for values in (ours, theirs)]
        return [f"{metric.title} ({metric.unit})", *medians, *ratio_cells(ours, theirs)]

    def markdown(self) -> str:
        rows = [self.row(metric) for metric in METRICS if metric in self.samples]
        if MIXED in self.samples and BASE in self.samples:
            cost = ratio_cells(self.samples[MIXED][GRAFT], self.samples[BASE][GRAFT])
            rows.append(["graft with different adapters against graft with none", "", "", *cost])
        table = markdown_table(["Workload", GRAFT, PEER, "Ratio", "Range of ratios"], rows)
        caption = "{machine}; {threads} threads; medians of {rounds} rounds.".format(
            **self.settings
        )
        warning = (
            f" Other processes disturbed {len(self.disturbed)} runs." if self.disturbed else ""
        )
        return f"{table}\n\n{caption}{warning}"

    def as_json(self) -> dict[str, Any]:
        results = {m.title: {"unit": m.unit, **sides} for m, sides in self.samples.items()}
        return {"settings": self.settings, "results": results, "disturbed": self.disturbed}
