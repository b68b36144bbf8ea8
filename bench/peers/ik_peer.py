"""ik_llama.cpp's server, a fork of llama.cpp with kernels of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.peers.llama_peer import NO_BYTE_TOKENS, slot_flags
from graft.commands.bench.servers import HOST, Program, Setup


@dataclass(frozen=True)
class IkLlamaCpp(Program):
    binaries: Path
    model: Path
    num_threads: int
    flags: Sequence[str] = ()

    def can_serve(self, setup: Setup) -> bool:
        return setup.num_adapters == 0  # its adapters apply to the whole server

    def command(self, setup: Setup, port: int) -> list[object]:
        words: list[object] = [self.binaries / "llama-server", "--model", self.model]
        words += ["--host", HOST, "--port", port, "--threads", self.num_threads]
        words += slot_flags(setup.num_sequences, setup.sequence_length)
        return [*words, "--cache-ram", 0, "--no-warmup", "--no-mmap", *self.flags]

    def request_fields(self, setup: Setup, adapter: int | None) -> dict[str, Any]:
        return {"cache_prompt": setup.prefix_caching, "logit_bias": NO_BYTE_TOKENS}
