"""The transformers and PEFT side of accuracy.py, which runs it in an environment with torch."""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from bench.quality.distributions import Distributions


def main() -> None:
    torch.set_grad_enabled(False)
    job = json.load(sys.stdin)
    model = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=torch.float32, attn_implementation="eager"
    )
    if job["adapter"]:
        model = PeftModel.from_pretrained(model, job["adapter"])
    top_k = min(job["top_k"], model.config.vocab_size)
    best = [
        model(torch.tensor([window[:-1]]), use_cache=False).logits[0].log_softmax(-1).topk(top_k)
        for window in job["windows"]
    ]
    token_ids = torch.cat([each.indices.int() for each in best]).numpy()
    logprobs = torch.cat([each.values for each in best]).numpy()
    Distributions(token_ids, logprobs).save(Path(job["output"]))


if __name__ == "__main__":
    main()
