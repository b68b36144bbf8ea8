"""--hf-overrides. Each case spoils a config's RoPE, and must get back to transformers' logprobs."""

import pytest
from support import FIXTURES, MODELS, edited_copy, read_json

from graft import LLM, SamplingParams

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PLAIN = {"rope_type": "default"}
GEMMA4 = {"rope_type": "proportional"}


@pytest.mark.parametrize(
    ("name", "spoiled", "overrides"),
    [
        ("rope-yarn", PLAIN, {"rope_scaling": YARN}),
        ("rope-yarn", LINEAR, {"rope_parameters": YARN}),
        ("rope-yarn", PLAIN | {"rope_theta": 7}, {"rope_scaling": YARN, "rope_theta": 2000}),
        ("rope-yarn", {"rope_theta": 7}, {"rope_theta": 2000}),
        ("rope-default", YARN, {"rope_scaling": None}),
        ("qwen3.5", YARN, {"rope_parameters": PLAIN}),
        ("qwen3.5", YARN, {"text_config": {"rope_scaling": PLAIN}}),
        ("qwen3.5", {"partial_rotary_factor": 1}, {"partial_rotary_factor": 0.5}),
        ("gemma3", YARN, {"rope_scaling": LINEAR}),
        ("gemma3", YARN, {"rope_parameters": {"full_attention": LINEAR}}),
        ("gemma4", {"factor": 4.0}, {"rope_scaling": GEMMA4}),
        ("gemma4", {"rope_theta": 7}, {"rope_theta": 5000}),
    ],
    ids=str,
)
def test_rope_takes_what_is_named_and_keeps_the_rest(name, spoiled, overrides, tmp_path):
    expected = read_json(FIXTURES / f"expected/{name}.json")
    folder = MODELS / expected["model"]
    config = expected.get("config") or read_json(folder / "config.json")
    rope = config.get("text_config", config)["rope_parameters"]
    rope.get("full_attention", rope).update(spoiled)
    folder = edited_copy(folder, tmp_path, {"config.json": config})
    case = next(case for case in expected["cases"] if not case["adapter"])

    def scores(**arguments):
        llm = LLM(folder, dtype="float32", num_threads=1, **arguments)
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": case["prompt"]}, params, use_tqdm=False)
        pairs = list(zip(output.prompt_logprobs, case["prompt"], strict=True))
        return [row[token].logprob for row, token in pairs[-len(case["prompt_logprobs"]) :]]

    wanted = pytest.approx(case["prompt_logprobs"], abs=1e-3)
    assert scores(hf_overrides=overrides) == wanted
    assert scores() != wanted


def test_a_key_at_the_top_reaches_a_multimodal_models_decoder():
    llm = LLM(MODELS / "qwen3.5", hf_overrides={"max_position_embeddings": 48})
    assert llm.model_config.max_model_len == 48
