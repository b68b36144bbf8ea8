"""Runs several adapters in one batch, eagerly and compiled. Takes MODEL, JSON cases, a length."""

import json
import sys

from vllm import LLM, SamplingParams, TokensPrompt
from vllm.lora.request import LoRARequest

model, cases = sys.argv[1], json.loads(sys.argv[2])
loras = [path and LoRARequest(f"lora{i}", i, path) for i, (path, _) in enumerate(cases, 1)]
prompts = [TokensPrompt(prompt_token_ids=ids) for _, ids in cases]
runs = []
for enforce_eager in (True, False):
    llm = LLM(model, enable_lora=True, max_loras=3, max_lora_rank=64, enforce_eager=enforce_eager)
    params = SamplingParams(temperature=0, max_tokens=int(sys.argv[3]), logprobs=0)
    samples = [output.outputs[0] for output in llm.generate(prompts, params, lora_request=loras)]
    runs.append([[list(one.token_ids), one.cumulative_logprob] for one in samples])
print(json.dumps(runs))
