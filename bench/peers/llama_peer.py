"""llama.cpp's server, with its best flags for each workload."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from graft.commands.bench.servers import HOST, Program, Setup, adapter_name

CONTEXT_STEP = 256
# Some versions answer 500 to invalid UTF-8, so the tokens of single bytes are never sampled.
NO_BYTE_TOKENS = {str(token): -100 for token in range(256)}


def has_slot_per_adapter(setup: Setup) -> bool:
    """Whether requests share a prefix. A slot keeps one only while its adapter stays the same, and
    lends it to no other slot, so one slot for each adapter computes the prefix least often."""
    return setup.prefix_caching and setup.num_sequences > 1


def slot_flags(num_slots: int, sequence_length: int) -> list[object]:
    slot_tokens = (sequence_length // CONTEXT_STEP + 1) * CONTEXT_STEP
    return ["--parallel", num_slots, "--ctx-size", num_slots * slot_tokens]


@cache
def unmapped_flags(binaries: Path) -> list[str]:
    """Older versions have no --load-mode."""
    usage = subprocess.run([binaries / "llama-server", "--help"], capture_output=True).stdout
    return ["--load-mode", "none"] if b"--load-mode" in usage else ["--no-mmap"]


@dataclass(frozen=True)
class LlamaCpp(Program):
    binaries: Path
    model: Path  # the adapters lie beside it
    num_threads: int
    flags: Sequence[str] = ()
    is_mapped: bool = False

    def command(self, setup: Setup, port: int) -> list[object]:
        num_slots = setup.num_sequences
        if has_slot_per_adapter(setup):
            num_slots = max(setup.num_adapters, 1)
        words: list[object] = [self.binaries / "llama-server", "--model", self.model]
        words += ["--host", HOST, "--port", port, "--threads", self.num_threads]
        words += slot_flags(num_slots, setup.sequence_length)
        # No workload needs a prompt back once it has left its slot.
        words += ["--offline", "--cache-ram", 0, "--fit", "off", "--no-warmup"]
        if not self.is_mapped:  # mapped weights stay beside their repacked copies
            words += unmapped_flags(self.binaries)
        # Flash attention is the faster on prompts and the slower on one deep sequence.
        is_deep = setup.prefix_caching and setup.num_sequences == 1
        words += ["--flash-attn", "off" if is_deep else "on"]
        if not setup.prefix_caching:
            words += ["--ctx-checkpoints", 0]  # or it splits prompts to save recurrent states
            words += ["--kv-unified"] * (num_slots > 1)  # faster in bursts
        for index in range(setup.num_adapters):
            words += ["--lora", self.model.parent / f"{adapter_name(index)}.gguf"]
        return [*words, *self.flags]

    def request_fields(self, setup: Setup, adapter: int | None) -> dict[str, Any]:
        # A request that names no adapter gets all of them. One of scale 0 is not computed.
        scales = [{"id": i, "scale": float(i == adapter)} for i in range(setup.num_adapters)]
        fields = {
            "cache_prompt": setup.prefix_caching,
            "lora": scales,
            "logit_bias": NO_BYTE_TOKENS,
        }
        return fields | ({"id_slot": adapter or 0} if has_slot_per_adapter(setup) else {})
