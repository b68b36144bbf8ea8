"""Tries a checkpoint that has just been quantized. Takes MODEL, a text and JSON token ids."""

import json
import sys

from vllm import LLM, SamplingParams

llm = LLM(model=sys.argv[1], trust_remote_code=True, max_model_len=4096, gpu_memory_utilization=0.8)
params = SamplingParams(temperature=0, max_tokens=4)
(of_text,) = llm.generate([sys.argv[2]], params)
(of_ids,) = llm.generate([{"prompt_token_ids": json.loads(sys.argv[3])}], params)
print(json.dumps({"text": of_text.outputs[0].text, "token_ids": list(of_ids.outputs[0].token_ids)}))
