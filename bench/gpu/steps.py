"""Decodes a few steps of Llama-3.1-8B's shape on a GPU, for a profiler to watch.

Profiling starts after a warm-up, so run it under `ncu --profile-from-start=off`.
"""

import argparse
import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.models.llama import LLAMA_8B, Llama
from bench.models.random_values import Floats, random_matrix
from bench.models.repeated import checkpoint
from graft import LLM, LoRARequest, SamplingParams, TokensPrompt
from graft.commands.bench.adapters import write_adapter

TOY = Llama("toy", 1, 1024, 256, head_dim=32, is_tied=False, vocab_size=1024)
NUM_ADAPTERS = 8
RANK = 16


def lora_factors(model: Llama, index: int) -> Iterator[tuple[str, Floats, Floats]]:
    for name, (outputs, inputs) in model.projections.items():
        a = random_matrix(f"{index}/{name}/A", (RANK, inputs))
        b = random_matrix(f"{index}/{name}/B", (outputs, RANK))
        for layer in range(model.num_layers):
            yield f"model.layers.{layer}.{name}", a, b


def start(models: Path, model: Llama, *, enforce_eager: bool) -> tuple[LLM, list[LoRARequest]]:
    """Loads the model and its adapters onto the GPU, and writes them first if need be."""
    os.environ["GRAFT_DEVICE"] = "cuda"
    folder = checkpoint(models, model)
    options = {"max_model_len": 1024, "enable_prefix_caching": False, "lora_rebase": "off"}
    llm = LLM(folder, enforce_eager=enforce_eager, **options)
    adapters = []
    for index in range(NUM_ADAPTERS):
        path = folder.with_name(f"{folder.name}-adapter-{index}")
        if not path.is_dir():
            write_adapter(path, lora_factors(model, index))
        adapters.append(LoRARequest(path.name, index + 1, path))
        llm.llm_engine.add_lora(adapters[-1])
    return llm, adapters


def run_steps(
    llm: LLM, adapters: Sequence[LoRARequest | None], num_steps: int, prompt_length: int = 1
) -> None:
    """There is a request for each item of `adapters`, and each takes part in every step."""
    prompts = [TokensPrompt(prompt_token_ids=[7] * prompt_length)] * len(adapters)
    params = SamplingParams(temperature=0, max_tokens=num_steps, ignore_eos=True)
    llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def start_profiler() -> None:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    status = (
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxPushCurrent_v2(context)
        or driver.cuProfilerStart()
    )
    if status:
        raise SystemExit(f"error: the driver did not start the profiler (status {status}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder for the checkpoints")
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--adapters", action="store_true", help=f"requests share {NUM_ADAPTERS}")
    parser.add_argument("--toy", action="store_true", help="use a model that suits the simulator")
    arguments = parser.parse_args()
    model = TOY if arguments.toy else LLAMA_8B.cut(2)
    llm, adapters = start(arguments.models, model, enforce_eager=True)
    each = [
        adapters[index % NUM_ADAPTERS] if arguments.adapters else None
        for index in range(arguments.requests)
    ]
    run_steps(llm, each, 1)
    start_profiler()
    run_steps(llm, each, 2)


if __name__ == "__main__":
    main()
