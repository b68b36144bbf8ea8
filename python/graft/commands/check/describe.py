"""Condenses the engine's facts into what a report shows."""

from collections import Counter
from collections.abc import Iterable, Iterator

from graft import _core
from graft.commands.check.findings import Finding
from graft.commands.check.report import Checkpoint, FormatGroup, Memory, Pooler, Skipped
from graft.commands.screen import shown_bytes
from graft.runtime.tasks import task_names


def describe_checkpoint(facts: _core.CheckpointFacts) -> Checkpoint:
    return Checkpoint(
        family=facts.model_type,
        vocab_size=facts.vocab_size,
        max_model_len=facts.max_model_len,
        formats=[FormatGroup(g.format, g.num_parameters, kinds(g.modules)) for g in facts.formats],
        skipped=[Skipped(each.reason, len(each.names), each.names[0]) for each in facts.skipped],
        assumed=facts.assumed,
        memory=Memory(
            facts.stored_bytes,
            facts.sequence_bytes,
            facts.available_bytes,
            gpu=facts.gpu_name or None,
            gpu_available_bytes=facts.gpu_available_bytes or None,
        ),
        tasks=list(task_names(facts.tasks)),
        pooling=describe_pooling(facts),
    )


def describe_pooling(facts: _core.CheckpointFacts | _core.AdapterFacts) -> Pooler | None:
    """None unless the default task pools."""
    task, info = next(iter(task_names(facts.tasks)), "generate"), facts.pooling
    if task == "generate":
        return None
    size = {"embed": info.embedding_size, "token_embed": info.token_embedding_size}.get(task)
    return Pooler(
        modes=[] if task.startswith("token_") else info.modes,
        embedding_size=size,
        normalizes=info.normalizes if size else None,
        labels=[] if size else info.labels,
        activation=None if size else info.activation,
        prompts={name: text for name, text in info.prompts.items() if text},
        default_prompt_name=info.default_prompt_name or None,
    )


def kinds(modules: Iterable[str]) -> dict[str, int]:
    return dict(Counter(map(_kind_of, modules)))


def memory_findings(memory: Memory) -> Iterator[Finding]:
    """Memory findings estimated from stored sizes, for when the model is not loaded."""
    if memory.gpu_available_bytes:
        if memory.stored_bytes <= memory.gpu_available_bytes:
            return
        yield Finding(
            "memory",
            "weights",
            f"The weights take {shown_bytes(memory.stored_bytes)} as stored, but graft may use "
            f"only {shown_bytes(memory.gpu_available_bytes)} of the {memory.gpu}. Raise "
            "--gpu-memory-utilization, use --tensor-parallel-size, or use a more strongly "
            "quantized copy.",
        )
    if memory.stored_bytes > memory.available_bytes:
        yield Finding(
            "memory",
            "weights",
            f"The weights take {shown_bytes(memory.stored_bytes)} as stored, but this process may "
            f"use only {shown_bytes(memory.available_bytes)}. Serve it on a larger machine, or use "
            "a more strongly quantized copy.",
        )


def start_finding(warning: str) -> Finding:
    """Converts one of the engine's startup warnings into a finding."""
    names_device = any(word in warning for word in ("CPU", "GPU", "CUDA", "kernels"))
    if names_device and not warning.startswith("One sequence"):
        return Finding("device", "device", warning)
    return Finding("memory", "cache", warning)


def _kind_of(module: str) -> str:
    """The module's kind, such as q_proj or experts.up_proj. A tower or projector is "vision"."""
    words = [w for w in module.split(".") if not w.isdigit() and w not in ("weight", "linear")]
    if any(word.startswith(("vis", "embed_vision", "multi_modal", "mlp1")) for word in words):
        return "vision"
    return f"experts.{words[-1]}" if "experts" in words[:-1] else words[-1]
