"""Formats a report for the terminal, verdict first."""

from collections.abc import Iterator, Mapping, Sequence

from graft.commands.check.findings import Finding
from graft.commands.check.report import (
    Adapter,
    Checkpoint,
    Difference,
    FastPath,
    Memory,
    Pooler,
    Report,
    Retrieval,
)
from graft.commands.screen import counted, hanging, quoted, shown_bytes

_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}
_VERDICTS = {"ok": "PASS", "warning": "PASS", "error": "FAIL"}
_INDENT = 11
_MAX_KINDS = 9


def for_terminal(report: Report) -> str:
    lines = hanging(f"{_VERDICTS[report.verdict]}  ", _verdict(report), _STYLES[report.verdict])
    for finding in report.findings:
        lines += ["", *_finding_lines(finding)]
    if rows := list(_rows(report)):
        lines += ["", *(line for key, text in rows for line in hanging(f"{key:<{_INDENT}}", text))]
    return "\n".join(lines)


def _verdict(report: Report) -> str:
    severities = [finding.severity for finding in report.findings]
    counts = [counted(n, kind) for kind in ("error", "warning") if (n := severities.count(kind))]
    scope = " in its configs and headers" if report.is_static else ""
    return f"{report.model}: {' and '.join(counts) or 'nothing is wrong'}{scope}."


def _finding_lines(finding: Finding) -> list[str]:
    title = f"{finding.code}: {finding.subject}"
    if finding.adapter not in (None, finding.subject):
        title += f" (adapter {finding.adapter})"
    lead = f"{finding.severity:<{_INDENT}}"
    return hanging(lead, title, _STYLES[finding.severity]) + hanging(" " * _INDENT, finding.message)


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    if report.checkpoint is None:
        return
    yield from _checkpoint_rows(report.checkpoint)
    if sense := report.sense:
        score = f"Perplexity {sense.perplexity:,.1f} on {sense.num_tokens} tokens of plain English"
        yield "Sense", f"{score}; guessing gives {sense.chance:,}"
    if report.retrieval:
        yield "Sense", _retrieval(report.retrieval)
    if report.fast_path:
        yield "Fast path", _fast_path(report.fast_path)
    for adapter in report.adapters:
        if adapter.rank is not None:
            yield "Adapter", f"{adapter.name}: {_binding(adapter)}"
            yield from (("", text) for text in _effects(adapter))
    if report.is_static:
        yield "Not run", "Values, sense, the fast path and adapters' effects: leave out --static"
    elif report.fast_path is None and report.verdict == "error":
        yield "Not run", "Sense, the fast path and adapters' effects: mend the errors first"


def _checkpoint_rows(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    size = _shown_count(sum(group.num_parameters for group in checkpoint.formats))
    tokens = f"a vocabulary of {checkpoint.vocab_size:,}"
    yield "Model", f"{checkpoint.family}, {size} parameters, {tokens}"
    if checkpoint.pooling:
        yield "Task", _task(checkpoint.tasks[0], checkpoint.pooling)
    elif not checkpoint.tasks:
        yield "Task", "None of its own: it serves only its adapters"
    for index, group in enumerate(checkpoint.formats):
        text = f"{group.format}: {_shown_count(group.num_parameters)} in {_modules(group.modules)}"
        yield "" if index else "Weights", text
    for index, skipped in enumerate(checkpoint.skipped):
        others = f" and {skipped.num_tensors - 1:,} more" * (skipped.num_tensors > 1)
        yield "" if index else "Skipped", f"{skipped.first}{others}, because {skipped.reason}"
    if checkpoint.assumed:
        yield "Assumed", ", ".join(value.replace(" = ", "=") for value in checkpoint.assumed)
    yield "Memory", _memory(checkpoint.memory, checkpoint.max_model_len)


def _task(task: str, pooling: Pooler) -> str:
    source = " and ".join(pooling.modes) + " pooling" if pooling.modes else "each token"
    if pooling.embedding_size:
        result = f"{pooling.embedding_size:,} values{', normalized' * bool(pooling.normalizes)}"
    else:
        names = [name for name in pooling.labels if name]
        listed = f" ({_some(names)})" if names else ""
        result = f"{counted(len(pooling.labels), 'label')}{listed}, {pooling.activation} activation"
    prompts = [
        f"{name} {quoted(text, 40)}{' (the default)' * (name == pooling.default_prompt_name)}"
        for name, text in pooling.prompts.items()
    ]
    return f"{task}: {source} to {result}" + (f"; prompts {_some(prompts)}" if prompts else "")


def _retrieval(found: Retrieval) -> str:
    return (
        f"Ranks the right answer first for {found.num_right} of {found.num_questions} plain "
        "English questions; guessing gives 1"
    )


def _difference(apart: Difference) -> str:
    if apart.cosine is not None:
        return f"cosine {apart.cosine:.6f}"
    if apart.label_agreement is None:
        return f"the score differs by {apart.max_logit_change:.2g}"
    return (
        f"{apart.label_agreement:.0%} of labels agree, and logits differ by up to "
        f"{apart.max_logit_change:.2g}"
    )


def _memory(memory: Memory, max_model_len: int) -> str:
    weights = shown_bytes(memory.loaded_bytes or memory.stored_bytes)
    cache = f"{shown_bytes(memory.sequence_bytes)} for each sequence"
    return (
        f"{weights} of weights{'' if memory.loaded_bytes else ' as stored'}, and "
        f"{cache if memory.sequence_bytes else 'no cache for inputs'} of {max_model_len:,} tokens"
    )


def _fast_path(path: FastPath) -> str:
    state = f"departs from the reference at {path.first_departure}"
    if path.first_departure is None:
        state = (
            f"agrees with the reference: no layer is off by over {max(path.errors.values()):.1%}"
        )
    if path.difference:
        state += f"; {_difference(path.difference)}"
    return f"{path.instruction_set} {state}" + ("" if path.kl is None else f"; KL {path.kl:.2g}")


def _binding(adapter: Adapter) -> str:
    parts = [f"rank {adapter.rank} on {_modules(adapter.lora_modules)}"] if adapter.rank else []
    if adapter.num_labels:
        parts.append(f"classifies into {counted(adapter.num_labels, 'label')}")
    elif adapter.replaced_modules:
        parts.append(f"replaces parts of {_modules(adapter.replaced_modules)}")
    return "; ".join(parts)


def _effects(adapter: Adapter) -> Iterator[str]:
    if adapter.pooling:
        yield f"Its task is {_task(adapter.tasks[0], adapter.pooling)}"
    if adapter.difference:
        yield f"Against the model without it, {_difference(adapter.difference)}"
    if adapter.retrieval:
        yield _retrieval(adapter.retrieval)
    if adapter.kl is not None:
        yield f"Changes the output by KL {adapter.kl:.3g}, to perplexity {adapter.perplexity:,.1f}"
    if adapter.is_rescaled:
        yield str(adapter.rebase_note).rstrip(".")
    elif adapter.is_rescaled is not None:
        yield "Needs no rebasing"


def _modules(kinds: Mapping[str, int]) -> str:
    total, names = sum(kinds.values()), _some([*kinds])
    return names if total == len(kinds) else f"{total:,} modules ({names})"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_KINDS]) + ", ..." * (len(names) > _MAX_KINDS)


def _shown_count(count: int) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return str(count)
