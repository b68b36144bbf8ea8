"""A comparison in words, for the terminal and for the page alike."""

from collections.abc import Sequence

from graft.commands.compare.comparison import Comparison, PromptResult, Reply
from graft.commands.compare.rankings import RankComparison
from graft.commands.compare.thresholds import Gate
from graft.commands.screen import columns, counted, hanging, quoted, styled

_NUM_WORST = 3


def headline(result: Comparison) -> str:
    total = len(result.prompts)
    if result.num_flips is not None:
        start = f"The label flips for {result.num_flips:,} of"
    else:
        subject = "replies" if result.task == "generate" else "tokens' labels"
        start = f"The {subject} differ for {total - result.num_same_replies:,} of"
    sentence = f"{start} {counted(total, 'prompt')}."
    if auroc := result.auroc:
        is_noise = auroc.change.low <= 0 <= auroc.change.high
        ending = "within the noise" if is_noise else "beyond the noise"
        return f"{sentence} AUROC goes from {auroc.a.value:.3f} to {auroc.b.value:.3f}, {ending}."
    return f"{sentence} KL is {result.kl.value:{kl_form(result)}} nats a token."


def kl_form(result: Comparison) -> str:
    kl = result.kl.value
    return ".1e" if 0 < kl < 0.001 else ".4f" if 0 < kl < 0.01 else ".3f"


def method(result: Comparison) -> str:
    if result.task != "generate":
        rows = counted(result.num_positions, "prompt" if result.task == "classify" else "token")
        return f"Over {rows}. KL is of B's labels from A's. Brackets are 95% intervals."
    return (
        f"Over {counted(result.num_positions, 'position')} of greedy replies, each followed until "
        f"the two part. KL is of B from A and a lower bound: it sees up to {result.top_k} tokens a "
        f"position, which hold {result.listed_probability:.1%} of A's probability. Brackets are "
        "95% intervals."
    )


def paired_rows(result: Comparison) -> list[list[str]]:
    return [
        [name, figure.a.shown(".3f"), figure.b.shown(".3f"), figure.change.shown("+.3f")]
        for name, figure in (("AUROC", result.auroc), ("Accuracy", result.accuracy))
        if figure
    ]


def framed(
    result: Comparison | RankComparison,
    gates: Sequence[Gate],
    title: str,
    body: Sequence[str],
    footer: str,
) -> str:
    lines = []
    for gate in sorted(gates, key=lambda gate: gate.passed):
        lead, style = ("PASS  ", "green") if gate.passed else ("FAIL  ", "red")
        lines += hanging(lead, str(gate), style)
    lines += [styled(line, "bold") for line in hanging("", title)]
    lines += ["", *hanging("A  ", result.a), *hanging("B  ", result.b), "", *body]
    for note in result.notes:
        lines += ["", *hanging("Note  ", note, "yellow")]
    return "\n".join([*lines, "", *hanging("", footer)])


def for_terminal(result: Comparison, gates: Sequence[Gate]) -> str:
    lines = columns(
        [
            ["KL, nats a token", result.kl.shown(kl_form(result))],
            ["Top-1 agreement", result.top1_agreement.shown(".1%")],
        ]
    )
    if rows := paired_rows(result):
        lines += ["", *columns([["", "A", "B", "B less A"], *rows])]
    if worst := result.worst()[:_NUM_WORST]:
        lines += ["", styled("Prompts that differ most", "bold")]
        lines += [line for prompt in worst for line in _prompt_lines(prompt)]
    return framed(result, gates, headline(result), lines, method(result))


def _prompt_lines(prompt: PromptResult) -> list[str]:
    first = hanging(f"{f'#{prompt.number}':<7}", f"KL {prompt.kl:.3g}  {quoted(prompt.prompt, 70)}")
    replies = [f"A {_reply(prompt.a)}", f"B {_reply(prompt.b)}"]
    if prompt.true_label is not None:
        replies.append(f"truth {quoted(prompt.true_label)}")
    rows = ["   ".join(replies)] if sum(map(len, replies)) < 76 else replies
    return first + [line for row in rows for line in hanging(" " * 7, row)]


def _reply(reply: Reply) -> str:
    if reply.label is None:
        return quoted(reply.text, 76)
    return f"{quoted(reply.label)} {reply.confidence:.0%}"
