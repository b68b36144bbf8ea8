"""Times transformers with PEFT on the burst of serving.py: 64 requests, 8 adapters, one batch.

The weights are random and in BF16, as transformers has no AWQ kernel of its own.
"""

import time
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from bench.gpu.serving import SIZES
from bench.models.llama import LLAMA_8B, LORA_RANK, NUM_ADAPTERS

NUM_STEPS = 16  # of the burst's decoding steps, which all take about as long


def main() -> None:
    names = [f"adapter{index}" for index in range(NUM_ADAPTERS)]
    lora = LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
    with torch.device("cuda"):
        config = AutoConfig.for_model(**LLAMA_8B.config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(model, lora, names[0], autocast_adapter_dtype=False)
        for name in names[1:]:
            model.add_adapter(name, lora)
        model.to(torch.bfloat16).eval()
        prompts = torch.randint(SIZES.vocab_size, (SIZES.burst_requests, SIZES.burst_prompt))
    in_turn = [names[index % NUM_ADAPTERS] for index in range(SIZES.burst_requests)]

    def seconds(num_tokens: int) -> float:
        start = time.perf_counter()
        lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
        model.generate(input_ids=prompts, adapter_names=in_turn, do_sample=False, **lengths).cpu()
        return time.perf_counter() - start

    seconds(2)
    prefill = median(seconds(1) for _ in range(3))
    step = (seconds(1 + NUM_STEPS) - prefill) / NUM_STEPS
    total = prefill + step * (SIZES.burst_output - 1)
    print(f"Prefill: {prefill * 1000:.0f} ms. A decoding step: {step * 1000:.0f} ms.")
    print(f"The burst: {SIZES.burst_requests * SIZES.burst_output / total:.0f} tok/s")


if __name__ == "__main__":
    main()
