"""Quantizes at load, and makes the calls of `lm_eval --model vllm`. Takes MODEL and JSON ids."""

import json
import sys
from importlib.metadata import version

from vllm import LLM, SamplingParams, TokensPrompt

model, prompts = sys.argv[1], [TokensPrompt(prompt_token_ids=p) for p in json.loads(sys.argv[2])]
llm = LLM(
    model=model, tensor_parallel_size=4, quantization="fp8", max_model_len=8192, enforce_eager=False
)
greedy = SamplingParams(temperature=0, max_tokens=8)
alone = [llm.generate(prompt, greedy)[0].outputs[0].text for prompt in prompts]

assert tuple(map(int, version("vllm").split("."))) >= (0, 9, 0)
llm = LLM(
    model=model,
    revision=None,
    dtype="auto",
    tokenizer=None,
    tokenizer_mode="auto",
    tokenizer_revision=None,
    trust_remote_code=False,
    tensor_parallel_size=1,
    max_model_len=None,
    max_num_seqs=None,
    quantization="fp8",
    seed=1234,
    enable_lora=False,
    max_lora_rank=16,
    enforce_eager=True,
)
scoring = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
scored = llm.generate(prompts, sampling_params=[scoring] * len(prompts), lora_request=None)
until = SamplingParams(
    max_tokens=8, stop=["Question:"], temperature=0.0, spaces_between_special_tokens=False
)
generated = llm.generate(prompts, sampling_params=[until] * len(prompts), use_tqdm=True)
report = {
    "max_length": llm.llm_engine.model_config.max_model_len,
    "alone": alone,
    "together": [output.outputs[0].text for output in generated],
    "logprobs": [
        [
            position[token].logprob
            for token, position in zip(
                one.prompt_token_ids[1:], one.prompt_logprobs[1:], strict=True
            )
        ]
        for one in scored
    ],
}
print(json.dumps(report))
