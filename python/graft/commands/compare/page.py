"""A comparison as one HTML page that needs no script and no other file."""

import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from graft.commands.compare import rank_summary, summary
from graft.commands.compare.comparison import Comparison
from graft.commands.compare.plots import plots_of, rank_plots_of
from graft.commands.compare.rankings import RankComparison
from graft.commands.compare.thresholds import Gate
from graft.errors import OptionError

_NUM_WORST = 10
_NUM_FLIPS = 50


def write_page(result: Comparison | RankComparison, gates: Sequence[Gate], file: str) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["parting"] = _parting
    shared = {"result": result, "gates": gates, "worst": result.worst()[:_NUM_WORST]}
    if isinstance(result, RankComparison):
        template = environment.get_template("rankings.html")
        page = template.render(shared, summary=rank_summary, plots=rank_plots_of(result))
    else:
        flips = [prompt for prompt in result.worst() if prompt.is_flipped][:_NUM_FLIPS]
        template = environment.get_template("replies.html")
        page = template.render(shared, summary=summary, plots=plots_of(result), flips=flips)
    try:
        Path(os.path.expanduser(file)).write_text(page, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise OptionError(f"--html: cannot write {file}: {error.strerror}.") from error


def _parting(text: str, other: str) -> int:
    """The index of the first character that differs."""
    pairs = enumerate(zip(text, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(text), len(other)))
