"""Every file in tests/fixtures/expected, which transformers and PEFT wrote, through LLM."""

import base64

import numpy as np
import pytest
from repack import narrowed, read_tensors, repack
from support import ADAPTERS, FIXTURES, MODELS, edited_copy, read_json

from bench.models.tensor_files import write_tensors
from graft import LLM, CheckpointError, LoRARequest, SamplingParams

EXPECTED = FIXTURES / "expected"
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


def each_form(folder):
    """One test for each file and each format that its cases have."""
    tests = []
    for path in sorted((EXPECTED / folder).glob("*.json")):
        expected = read_json(path)
        for form in dict.fromkeys(case.get("form") for case in expected["cases"]):
            tests.append(pytest.param(expected, form, id=f"{path.stem}-{form or 'stored'}"))
    return pytest.mark.parametrize(("expected", "form"), tests)


def cases_in(form, expected):
    return [case for case in expected["cases"] if case.get("form") == form]


def check_file(expected, form, dtype, tmp_path):
    folder = MODELS / expected["model"]
    if form:
        repack(folder, tmp_path, form)
        folder = tmp_path
    elif expected.get("config"):
        folder = edited_copy(folder, tmp_path, {"config.json": expected["config"]})
    check(folder, dtype, cases_in(form, expected))


@on_both_paths
@each_form("")
def test_matches_transformers_and_peft(expected, form, dtype, tmp_path):
    check_file(expected, form, dtype, tmp_path)


@on_both_paths
@each_form("repacked")
def test_every_family_in_every_form_takes_an_adapter(expected, form, dtype, tmp_path):
    check_file(expected, form, dtype, tmp_path)


@on_both_paths
@each_form("images")
def test_images_give_the_processors_tokens_and_the_same_logprobs(expected, form, dtype, tmp_path):
    check_file(expected, form, dtype, tmp_path)


def check_with_tensors(file, edit, tmp_path):
    expected = read_json(EXPECTED / f"{file}.json")
    folder = edited_copy(MODELS / expected["model"], tmp_path, {})
    tensors = {name: narrowed(value) for name, value in read_tensors(folder).items()}
    write_tensors(folder / "model.safetensors", edit(tensors))
    check(folder, "float32", cases_in(None, expected))


IN_MEMORY = {
    "language_model.model.": "model.language_model.",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
}


@pytest.mark.parametrize(
    ("file", "prefixes"),
    [
        ("images/gemma3", {"vision_tower.": "vision_tower.vision_model."}),
        ("images/gemma3", IN_MEMORY),
        ("images/internvl-hf", IN_MEMORY),
        ("qwen3.5-text", {"model.": "model.language_model."}),
        ("nemotron-h", {"backbone.": "model."}),
    ],
)
def test_tensors_may_have_the_prefixes_of_other_versions_of_transformers(file, prefixes, tmp_path):
    def renamed(key):
        old = next((prefix for prefix in prefixes if key.startswith(prefix)), "")
        return prefixes.get(old, "") + key.removeprefix(old)

    check_with_tensors(file, lambda old: {renamed(key): old[key] for key in old}, tmp_path)


def test_gpt2_as_published_has_no_prefix_and_stores_its_masks(tmp_path):
    mask = np.tril(np.ones((1, 1, 256, 256), np.float32))
    masks = {f"h.{layer}.attn.bias": mask for layer in range(2)}

    def published(tensors):
        return {key.removeprefix("transformer."): tensors[key] for key in tensors} | masks

    check_with_tensors("gpt2", published, tmp_path)


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path):
    expected = read_json(EXPECTED / "deepseek-v3-old.json")
    expected["config"]["model_type"] = "kimi_k2"
    check_file(expected, None, "float32", tmp_path)


def test_a_tower_that_graft_does_not_run_is_refused_with_the_remedy(tmp_path):
    tower = {"model.vision_tower.ln_pre.weight": np.ones(32, np.float32)}
    with pytest.raises(CheckpointError, match="--language-model-only"):
        check_with_tensors("muse-glimmer", lambda tensors: tensors | tower, tmp_path)
    assert LLM(tmp_path, language_model_only=True).generate("a", use_tqdm=False)[0].finished


SHARED_KV = "model.language_model.layers.3.self_attn"
NEXT = "model.layers.2.self_attn"


@pytest.mark.parametrize(
    ("file", "unused"),
    [
        ("qwen3.5", {"mtp.fc.weight": (64, 128), "mtp.norm.weight": (64,)}),
        ("gemma4", {f"{SHARED_KV}.k_proj.weight": (32, 64), f"{SHARED_KV}.k_norm.weight": (32,)}),
        ("gemma4", {"model.embed_audio.embedding_projection.weight": (64, 16)}),
        # The layer after the last predicts a second token.
        (
            "deepseek-v3",
            {"model.layers.2.eh_proj.weight": (64, 128), f"{NEXT}.q_a_proj.weight": (32, 64)},
        ),
        ("glm4-moe", {"model.layers.2.enorm.weight": (64,), f"{NEXT}.q_proj.weight": (64, 64)}),
        ("qwen3-next", {"mtp.fc.weight": (64, 128), "mtp.norm.weight": (64,)}),
    ],
)
def test_tensors_that_publishers_store_and_transformers_ignores_change_nothing(
    file, unused, tmp_path
):
    ones = {name: np.ones(shape, np.float32) for name, shape in unused.items()}
    check_with_tensors(file, lambda tensors: tensors | ones, tmp_path)


def test_a_huge_output_of_gpt2s_last_norm_magnifies_no_rounding(tmp_path):
    """As in the published weights, it meets a column of the head that is alike for all tokens."""
    tensors = read_tensors(MODELS / "gpt2")
    tensors["transformer.ln_f.bias"][3], tensors["transformer.wte.weight"][:, 3] = 1000, 1 / 64
    source = edited_copy(MODELS / "gpt2", tmp_path / "source", {"model.safetensors": None})
    write_tensors(source / "model.safetensors", tensors)
    repack(source, tmp_path / "awq", "awq")
    prompt = list(range(1, 41))
    exact, fast = (
        run(tmp_path / "awq", dtype, [{"prompt": prompt, "greedy": [0], "adapter": None}])[0]
        for dtype in ("float32", "auto")
    )
    rows = zip(prompt[1:], exact.prompt_logprobs[1:], fast.prompt_logprobs[1:], strict=True)
    errors = [abs(a[token].logprob - b[token].logprob) for token, a, b in rows]
    assert np.mean(errors) <= FAST_QUANTIZED[1]
