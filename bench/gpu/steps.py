"""Prints where the time of a step goes on a GPU, for Llama-3.1-8B's shape in AWQ.

PyTorch's profiler records the kernels. They overlap, so each is charged the time from the end of
the one before to its own end.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench.markdown_table import markdown_table
from bench.models.llama import LLAMA_8B, Llama
from bench.models.repeated import TOY, adapters, checkpoint
from graft import LLM, LoRARequest, SamplingParams, TokensPrompt

Kernel = dict[str, Any]  # an event of a Chrome trace


@dataclass(frozen=True)
class Workload:
    name: str
    num_requests: int
    num_adapters: int
    num_steps: int
    prompt_length: int = 1

    def run(self, llm: LLM, loras: Sequence[LoRARequest]) -> None:
        count = self.num_requests
        prompts = [TokensPrompt(prompt_token_ids=list(range(self.prompt_length)))] * count
        each = [loras[i % self.num_adapters] if self.num_adapters else None for i in range(count)]
        params = SamplingParams(temperature=0, max_tokens=self.num_steps, ignore_eos=True)
        llm.generate(prompts, params, lora_request=each, use_tqdm=False)


WORKLOADS = [
    Workload("Decode, one sequence", 1, 0, 8, prompt_length=128),
    Workload("Decode, 64 sequences", 64, 0, 16, prompt_length=192),
    Workload("Decode, 64 sequences with 8 adapters", 64, 8, 16, prompt_length=192),
    Workload("Prefill 2048", 1, 0, 1, prompt_length=2048),
    Workload("Prefill 16 x 128 with 8 adapters", 16, 8, 1, prompt_length=128),
]


def start(models: Path, model: Llama, max_model_len: int) -> tuple[LLM, list[LoRARequest]]:
    """Loads the model and its adapters onto the GPU, and writes them first if need be."""
    os.environ["GRAFT_DEVICE"] = "cuda"
    options = {"enable_prefix_caching": False, "lora_rebase": "off"}
    llm = LLM(checkpoint(models, model), max_model_len=max_model_len, **options)
    paths = adapters(models, model)
    loras = [LoRARequest(path.name, index + 1, path) for index, path in enumerate(paths)]
    for lora in loras:
        llm.llm_engine.add_lora(lora)
    return llm, loras


def record_kernels(work: Callable[[], None]) -> list[Kernel]:
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profiler.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    return sorted((each for each in events if each.get("cat") == "kernel"), key=end_of)


def end_of(kernel: Kernel) -> float:
    return float(kernel["ts"] + kernel["dur"])


def print_step(title: str, kernels: Sequence[Kernel], num_steps: int) -> None:
    """Takes a step from the middle of the decoding, in which every request takes part."""
    starts = [i for i, each in enumerate(kernels) if each["name"].startswith("embed")]
    first = starts[-1] if num_steps == 1 else starts[-num_steps // 2 - 2]
    step = kernels[first : next((i for i in starts if i > first), None)]
    times = defaultdict(list)
    before, previous = step[0]["ts"], ""
    for kernel in step:
        # A kernel may serve several places in a layer. Its predecessor tells them apart.
        name = f"{kernel['name']} {'x'.join(str(n) for n in kernel['args']['grid'] if n > 1)}"
        times[name, previous].append(end_of(kernel) - before)
        before, previous = end_of(kernel), name
    rows = [
        [name, str(len(each)), f"{median(each):.1f}", f"{sum(each):.0f}"]
        for (name, _), each in times.items()
    ]
    print(f"\n{title}: {before - step[0]['ts']:.0f} us\n")
    print(markdown_table(["Kernel and grid", "Launches", "Median (us)", "Total (us)"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder for the checkpoints")
    parser.add_argument("--toy", action="store_true", help="run a small model, with no profiler")
    arguments = parser.parse_args()
    llm, loras = start(arguments.models, TOY if arguments.toy else LLAMA_8B, max_model_len=4096)
    if arguments.toy:
        return Workload("toy", 2, 2, 2).run(llm, loras)
    for work in WORKLOADS:
        work.run(llm, loras)
        kernels = record_kernels(partial(work.run, llm, loras))
        print_step(work.name, kernels, work.num_steps)


if __name__ == "__main__":
    main()
