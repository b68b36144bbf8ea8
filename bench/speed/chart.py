"""Draws graft's lead over its main peer, from a file that bench.speed.run wrote."""

import argparse
import sys
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bench.speed.report import load, peers_of, ratios_to
from graft.commands.bench.results import Results

# The background is the page's, so both colours must stand out from white and from black.
INK, BAR = "#737d89", "#3b82d9"
BAR_ALPHA = 0.45  # so that a range shows on its bar
LESS_IS_BETTER = {"s", "MiB"}
STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "graft",  # the same results give the same file
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}
RANGE: dict[Any, Any] = {"color": BAR, "marker": "|", "markersize": 8, "markeredgewidth": 1.5}
CEILING: dict[Any, Any] = {
    "color": INK,
    "marker": "D",
    "markersize": 5,
    "fillstyle": "none",
    "linestyle": "",
}


def draw(results: Results, peer: str) -> Figure:
    rows = {name: row for name, row in results.rows.items() if ratios_to(results, name, peer)}
    figure = Figure(figsize=(7.6, 1.1 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, (name, row) in enumerate(rows.items()):
        power = -1 if row.unit in LESS_IS_BETTER else 1
        leads = [ratio**power for ratio in ratios_to(results, name, peer)]
        axes.barh(y, median(leads), height=0.6, color=BAR, alpha=BAR_ALPHA)
        axes.plot([min(leads), max(leads)], [y, y], **RANGE)
        if row.ceiling:
            axes.plot(row.ceiling / median(results.values(name, peer)), y, **CEILING)
        # The figures stand in a column, clear of every mark.
        label = f"{median(leads):.2f}\N{MULTIPLICATION SIGN}"
        place = axes.get_yaxis_transform()
        axes.text(
            -0.015, y, label, transform=place, ha="right", va="center_baseline", weight="bold"
        )
    axes.axvline(1, color=INK, linewidth=1, linestyle=":")
    axes.set_yticks(range(len(rows)), [row.title for row in rows.values()])
    axes.tick_params(axis="y", length=0, pad=50)
    axes.invert_yaxis()
    axes.set_xlabel(f"Times as fast, or as small, as {peer}")
    axes.spines[["top", "right", "left"]].set_visible(False)
    keys = [
        Patch(facecolor=BAR, alpha=BAR_ALPHA, label="graft, median"),
        Line2D([], [], label="Range of rounds", **RANGE),
        Line2D([], [], label="The machine's limit", **CEILING),
    ]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what bench.speed.run wrote with --json")
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    arguments = parser.parse_args()
    results = load(arguments.results)
    if not (peers := peers_of(results)):
        sys.exit(f"error: {arguments.results} has graft alone. Add rounds with --peer.")
    try:
        with matplotlib.rc_context(STYLE):
            figure = draw(results, peers[0])
            figure.savefig(arguments.output, transparent=True, metadata={"Date": None})
    except (OSError, ValueError) as error:
        sys.exit(f"error: {arguments.output} cannot be written: {error}")


if __name__ == "__main__":
    main()
