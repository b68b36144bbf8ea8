"""Every file in tests/fixtures/expected, which transformers and PEFT wrote, through LLM."""

import base64

import pytest
from repack import FORMATS, narrowed, read_tensors, repack, write_tensors
from support import ADAPTERS, FIXTURES, MODELS, edited_copy, read_json

from graft import LLM, LoRARequest, SamplingParams


def expectations(folder):
    return {path.stem: read_json(path) for path in sorted((FIXTURES / folder).glob("*.json"))}


STORED = expectations("expected")
REPACKED = expectations("expected/repacked")
WITH_IMAGES = expectations("expected/images")
# (largest, mean) error of a logprob. In float32 only the order of sums differs. The fast path
# rounds the cache to 16 bits, and a quantized model's activations to 8.
FLOAT32 = (1e-3, 1e-4)
FAST = (0.1, 0.02)
FAST_QUANTIZED = (0.5, 0.1)

on_both_paths = pytest.mark.parametrize("dtype", ["float32", "auto"])


def conversation(case):
    content = [{"type": "text", "text": case["texts"][0]}]
    for file, text in zip(case["images"], case["texts"][1:], strict=True):
        data = base64.b64encode((FIXTURES / "images" / file).read_bytes()).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        content += [image, {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def run(folder, dtype, cases):
    """All cases in one batch."""
    llm = LLM(folder, dtype=dtype, num_threads=1)
    if "images" in cases[0]:
        call, prompts = llm.chat, [conversation(case) for case in cases]
    else:
        call, prompts = llm.generate, [{"prompt_token_ids": case["prompt"]} for case in cases]
    return call(
        prompts,
        [
            SamplingParams(
                temperature=0, max_tokens=len(c["greedy"]), logprobs=0, prompt_logprobs=0
            )
            for c in cases
        ],
        lora_request=[
            case["adapter"] and LoRARequest(case["adapter"], i + 1, ADAPTERS / case["adapter"])
            for i, case in enumerate(cases)
        ],
        use_tqdm=False,
    )


def logprob_errors(case, output):
    sample = output.outputs[0]
    assert output.prompt_token_ids == case["prompt"]
    assert sample.token_ids == case["greedy"]
    assert output.prompt_logprobs[0] is None
    first = -len(case["prompt_logprobs"])
    positions = output.prompt_logprobs[first:] + sample.logprobs
    tokens = case["prompt"][first:] + case["greedy"]
    wanted = case["prompt_logprobs"] + case["greedy_logprobs"]
    return [abs(p[t].logprob - w) for p, t, w in zip(positions, tokens, wanted, strict=True)]


def check(folder, dtype, cases):
    is_quantized = "quantization_config" in read_json(folder / "config.json")
    largest, mean = FLOAT32 if dtype == "float32" else FAST_QUANTIZED if is_quantized else FAST
    for case, output in zip(cases, run(folder, dtype, cases), strict=True):
        errors = logprob_errors(case, output)
        assert max(errors) <= largest, case["adapter"]
        assert sum(errors) / len(errors) <= mean, case["adapter"]


def check_in_form(expected, form, dtype, tmp_path):
    folder = MODELS / expected["model"]
    if form:
        repack(folder, tmp_path, form)
    cases = [case for case in expected["cases"] if case["form"] == form]
    check(tmp_path if form else folder, dtype, cases)


@on_both_paths
@pytest.mark.parametrize("name", STORED)
def test_matches_transformers_and_peft(name, dtype, tmp_path):
    expected = STORED[name]
    folder = MODELS / expected["model"]
    if expected["config"]:
        folder = edited_copy(folder, tmp_path, {"config.json": expected["config"]})
    check(folder, dtype, expected["cases"])


@on_both_paths
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", REPACKED)
def test_every_family_in_every_form_takes_an_adapter(name, form, dtype, tmp_path):
    check_in_form(REPACKED[name], form, dtype, tmp_path)


@on_both_paths
@pytest.mark.parametrize("form", [None, *FORMATS])
@pytest.mark.parametrize("name", WITH_IMAGES)
def test_images_give_the_processors_tokens_and_the_models_logprobs(name, form, dtype, tmp_path):
    check_in_form(WITH_IMAGES[name], form, dtype, tmp_path)


IN_MEMORY = {
    "language_model.model.": "model.language_model.",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
}


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("gemma3", {"vision_tower.": "vision_tower.vision_model."}),
        ("gemma3", IN_MEMORY),
        ("internvl-hf", IN_MEMORY),
        ("qwen3.5-text", {"model.": "model.language_model."}),
    ],
)
def test_tensors_may_have_the_prefixes_of_other_versions_of_transformers(name, prefixes, tmp_path):
    def renamed(key):
        old = next((prefix for prefix in prefixes if key.startswith(prefix)), "")
        return prefixes.get(old, "") + key.removeprefix(old)

    folder = edited_copy(MODELS / name, tmp_path, {})
    tensors = {renamed(key): narrowed(value) for key, value in read_tensors(folder).items()}
    write_tensors(folder / "model.safetensors", tensors)
    cases = (WITH_IMAGES.get(name) or STORED[name])["cases"]
    check(folder, "float32", [case for case in cases if not case.get("form")])
