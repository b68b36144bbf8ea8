"""vLLM's CPU build, on graft's checkpoint and adapters."""

import os
from dataclasses import dataclass
from pathlib import Path

from bench.models.llama import LORA_RANK
from graft.base.files import Json
from graft.commands.bench.servers import HOST, Program, Setup, adapter_name

CACHE_GIB = 1  # vLLM allocates it at the start; the largest workload fills half


@dataclass(frozen=True)
class Vllm(Program):
    python: Path  # of an environment with vLLM's CPU build
    models: Path
    num_threads: int

    def command(self, setup: Setup, port: int) -> list[object]:
        words: list[object] = [self.python.with_name("vllm"), "serve", self.models / "awq"]
        words += ["--served-model-name", "base", "--host", HOST, "--port", port]
        words += ["--dtype", "bfloat16", "--enable-prompt-tokens-details"]
        words += ["--max-model-len", setup.sequence_length, "--max-num-seqs", setup.num_sequences]
        words.append(f"--{'' if setup.prefix_caching else 'no-'}enable-prefix-caching")
        if names := [adapter_name(index) for index in range(setup.num_adapters)]:
            words += ["--enable-lora", "--max-loras", len(names), "--max-lora-rank", LORA_RANK]
            words += ["--lora-modules", *(f"{name}={self.models / name}" for name in names)]
        return words

    def request_fields(self, setup: Setup, adapter: int | None) -> Json:
        return {"model": "base" if adapter is None else adapter_name(adapter)}

    def environment(self, setup: Setup) -> dict[str, str]:
        cpus = sorted(os.sched_getaffinity(0))[: self.num_threads]
        return {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cpus)),
            "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GIB),
            "VLLM_API_KEY": "",
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
        }
