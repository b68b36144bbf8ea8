"""What PEFT computed with the families' adapters, and how far graft is from it."""

import numpy as np
from PIL import Image
from support import ADAPTERS, FIXTURES, MODELS, read_json, reference_cases

from graft import LLM, EngineArgs, LoRARequest, SamplingParams, _core

OPTIONS = FIXTURES / "family-peft"
CASES = {path.parent.name: read_json(path) for path in sorted(OPTIONS.glob("*/expected.json"))}
EXACT = 1e-3  # only the order of sums differs
SCORE = SamplingParams(max_tokens=1, prompt_logprobs=0)


def case_of(name, model=None):
    """An adapter's folder, and what PEFT computes with it."""
    if name in CASES:
        return OPTIONS / name, CASES[name]
    case = next(case for case in reference_cases(model) if case["adapter"] == name)
    return ADAPTERS / name, case | {"model": model, "logprobs": case["prompt_logprobs"]}


def error_of(adapter, case, model=None, **arguments):
    """The largest distance from what PEFT computed."""
    llm = LLM(model or MODELS / case["model"], dtype="float32", **arguments)
    options = {"lora_request": LoRARequest("a", 1, adapter), "use_tqdm": False}
    prompt = {"prompt_token_ids": case["prompt"]}
    if "label_logits" in case:
        (output,) = llm.classify(prompt, **options)
        wanted = np.exp(case["label_logits"]) / np.exp(case["label_logits"]).sum()
        return np.abs(output.outputs.probs - wanted).max()
    if "image" in case:
        picture = {
            "type": "image_pil",
            "image_pil": Image.open(FIXTURES / "images" / case["image"]),
        }
        before, after = ({"type": "text", "text": text} for text in case["texts"])
        (output,) = llm.chat(
            [{"role": "user", "content": [before, picture, after]}], SCORE, **options
        )
    else:
        (output,) = llm.generate(prompt, SCORE, **options)
    assert output.prompt_token_ids == case["prompt"]
    count = len(case["logprobs"])
    pairs = zip(output.prompt_logprobs[-count:], case["prompt"][-count:], strict=True)
    return np.abs(np.array([each[token].logprob for each, token in pairs]) - case["logprobs"]).max()


def engine_for(model, **arguments):
    args = EngineArgs(model=model, dtype="float32", max_model_len=16, max_num_seqs=1, **arguments)
    return _core.Engine(args.engine_options(model))
