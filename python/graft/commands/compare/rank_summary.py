"""A comparison of rankings in words, for the terminal and for the page alike."""

from collections.abc import Sequence

from graft.commands.compare.rankings import RankComparison, Ranking
from graft.commands.compare.statistics import Estimate
from graft.commands.compare.summary import framed
from graft.commands.compare.thresholds import Gate
from graft.commands.screen import columns, counted, hanging, quoted, styled

_NUM_WORST = 3


def headline(result: RankComparison) -> str:
    num_changed = sum(not prompt.keeps_first for prompt in result.prompts)
    subject = "nearest neighbour" if result.task == "embed" else "best document"
    sentence = (
        f"The {subject} changes for {num_changed:,} of {counted(len(result.prompts), 'prompt')}."
    )
    if result.min_cosine is not None:
        return f"{sentence} The lowest cosine is {result.min_cosine:.6f}."
    if result.max_score_change is not None:
        return f"{sentence} Scores change by up to {result.max_score_change:.3g}."
    return sentence


def figures(result: RankComparison) -> list[tuple[str, Estimate, str]]:
    """Each figure's title, estimate and format."""
    return [
        *([("Mean cosine", result.cosine, ".6f")] if result.cosine else []),
        ("Top-1 agreement", result.top1_agreement, ".1%"),
        (f"Top-{result.top_k} overlap", result.overlap, ".1%"),
        ("Change of rank", result.rank_change, ".2f"),
    ]


def method(result: RankComparison) -> str:
    ranked = "the other prompts by cosine" if result.task == "embed" else "its documents by score"
    return (
        f"For each prompt, both sides rank {ranked}. Overlap and change of rank follow A's first "
        f"{result.top_k}, and never more than half. Brackets are 95% intervals."
    )


def change(prompt: Ranking) -> str:
    parts = [f"rank {prompt.rank_change:.3g}"]
    if prompt.cosine is not None:
        parts.append(f"cosine {prompt.cosine:.6f}")
    if prompt.score_change is not None:
        parts.append(f"score {prompt.score_change:.3g}")
    return ", ".join(parts)


def for_terminal(result: RankComparison, gates: Sequence[Gate]) -> str:
    lines = columns([[title, figure.shown(form)] for title, figure, form in figures(result)])
    if worst := result.worst()[:_NUM_WORST]:
        lines += ["", styled("Prompts that differ most", "bold")]
    for prompt in worst:
        lines += hanging(f"{f'#{prompt.number}':<7}", f"{change(prompt)}  {quoted(prompt.prompt)}")
        for side, text in () if prompt.keeps_first else (("A", prompt.a), ("B", prompt.b)):
            lines += hanging(" " * 7, f"{side} {quoted(text, 76)}")
    return framed(result, gates, headline(result), lines, method(result))
