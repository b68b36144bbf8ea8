"""A web service around AsyncLLMEngine, which it makes while uvicorn imports it."""

import os

from fastapi import FastAPI
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils import random_uuid

app = FastAPI()
engine = AsyncLLMEngine.from_engine_args(
    AsyncEngineArgs(
        model=os.environ["MODEL"],
        enable_lora=True,
        max_loras=1,
        device="cuda",
        trust_remote_code=True,
    )
)


@app.post("/generate")
async def generate(body: dict):
    lora_request = LoRARequest("tuned", 1, body["adapter"]) if body["adapter"] else None
    params = SamplingParams(temperature=0, max_tokens=8)
    prompt = {"prompt_token_ids": body["prompt"]}
    async for output in engine.generate(prompt, params, random_uuid(), lora_request=lora_request):
        final = output
    return list(final.outputs[0].token_ids)
