"""Roofline ceilings: a step takes the larger of its compute time and its memory read time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graft import _core
from graft.commands.screen import counted

_RATES = ("read_bytes", "int4", "int8", "float32", "gpu_multiply_adds")


@dataclass(frozen=True)
class Span:
    """Tokens [begin, end) of one sequence."""

    begin: int
    end: int
    adapter: int | None = None
    is_sampled: bool = True  # whether the logits of its last token are read


@dataclass(frozen=True)
class Plan:
    """A workload, scheduled in the fewest possible steps."""

    num_units: int  # the number of tokens or requests that the throughput counts
    steps: Sequence[Sequence[Span]]


@dataclass(frozen=True)
class Limits:
    """The machine's measured peak rates. Mirrors _core.MachineLimits."""

    instruction_set: str
    num_threads: int
    read_bytes: float
    int4: float
    int8: float
    float32: float
    gpu_name: str = ""
    gpu_multiply_adds: float = 0.0

    def best_with(self, other: Limits) -> Limits:
        best = {rate: max(getattr(self, rate), getattr(other, rate)) for rate in _RATES}
        return replace(self, **best)

    def seconds_for(self, int4: float = 0, int8: float = 0, float32: float = 0) -> float:
        """The time that these multiply-adds take. A GPU has one rate for all types."""
        if self.gpu_name:
            return (int4 + int8 + float32) / self.gpu_multiply_adds
        return int4 / self.int4 + int8 / self.int8 + float32 / self.float32

    def describe(self) -> str:
        if self.gpu_name:
            return (
                f"Limits of the {self.instruction_set} kernels: {self.read_bytes / 1e9:.4g} GB/s "
                f"in a sum of tensors, and {self.gpu_multiply_adds / 1e12:.3g} trillion "
                "multiply-adds a second in a dense product."
            )
        return (
            f"Limits of {counted(self.num_threads, 'thread')} with {self.instruction_set}: "
            f"{self.read_bytes / 1e9:.1f} GB/s from memory, and {self.int4 / 1e9:.0f} (4-bit), "
            f"{self.int8 / 1e9:.0f} (8-bit) or {self.float32 / 1e9:.0f} (float32) billion "
            "multiply-adds a second."
        )


def ceiling(plan: Plan, work: _core.ModelWork, limits: Limits) -> float:
    """The highest possible throughput, in the plan's units per second."""
    return plan.num_units / sum(
        max(_compute_seconds(step, work, limits), _bytes_read(step, work) / limits.read_bytes)
        for step in plan.steps
    )


def _tokens_of(span: Span, work: _core.ModelWork) -> list[tuple[_core.TokenWork, range]]:
    """Splits the span into unsampled and sampled positions, each with its work per token."""
    index = 0 if span.adapter is None else 1 + span.adapter
    first_sampled = span.end - span.is_sampled
    return [
        (work.unsampled[index], range(span.begin, first_sampled)),
        (work.sampled[index], range(first_sampled, span.end)),
    ]


def _keys_seen(layers: _core.AttentionWork, position: int) -> int:
    if layers.chunk:
        return position % layers.chunk + 1
    return min(position + 1, layers.window or position + 1)


def _compute_seconds(step: Sequence[Span], work: _core.ModelWork, limits: Limits) -> float:
    seconds = 0.0
    for token, positions in (part for span in step for part in _tokens_of(span, work)):
        seconds += len(positions) * limits.seconds_for(token.int4, token.int8, token.float32)
        for layers in token.attention:
            num_keys = sum(_keys_seen(layers, position) for position in positions)
            seconds += limits.seconds_for(float32=num_keys * layers.multiply_adds)
    return seconds


def _bytes_read(step: Sequence[Span], work: _core.ModelWork) -> float:
    """Counts each weight and adapter once, plus each sequence's KV cache and recurrent state."""
    base = work.sampled[0]
    total = base.weight_bytes
    if work.all_expert_bytes:  # assume that each token picks its experts at random
        num_tokens = sum(span.end - span.begin for span in step)
        unpicked = (1 - base.expert_bytes / work.all_expert_bytes) ** num_tokens
        total += work.all_expert_bytes * (1 - unpicked)
    adapters = {span.adapter for span in step if span.adapter is not None}
    total += sum(work.sampled[1 + adapter].adapter_bytes for adapter in adapters)
    for span in step:
        total += base.state_bytes
        total += sum(_keys_seen(each, span.end - 1) * each.cache_bytes for each in base.attention)
    return total
