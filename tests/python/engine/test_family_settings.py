"""Settings that only some families have."""

import math

import pytest
from support import FIXTURES, MODELS, edited_copy, read_json

from graft import LLM, SamplingParams
from graft.errors import CheckpointError


def case_of(name):
    cases = read_json(FIXTURES / f"expected/{name}.json")["cases"]
    return next(case for case in cases if not case["adapter"])


def largest_error(model, case, **options):
    llm = LLM(model, dtype="float32", num_threads=1, **options)
    (output,) = llm.generate(
        {"prompt_token_ids": case["prompt"]},
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        use_tqdm=False,
    )
    rows = zip(output.prompt_logprobs[1:], case["prompt"][1:], case["prompt_logprobs"], strict=True)
    return max(abs(row[token].logprob - wanted) for row, token, wanted in rows)


def test_the_layers_that_mxfp4_leaves_plain_may_be_quantized_at_load():
    model, case = MODELS / "gpt-oss-mxfp4", case_of("gpt-oss-mxfp4")
    assert largest_error(model, case, quantization="mxfp4") < 1e-3
    assert 1e-3 < largest_error(model, case, quantization="int8") < 0.5


def test_the_longest_sequence_chooses_longropes_factors(tmp_path, caplog):
    """The fixture's long factors become the short ones of a model with a longer first context."""
    config = read_json(MODELS / "phi3/config.json")
    rope, length = config["rope_parameters"], config["original_max_position_embeddings"]
    growth = config["max_position_embeddings"] / length
    rope["attention_factor"] = math.sqrt(1 + math.log(growth) / math.log(length))
    rope["short_factor"], rope["long_factor"] = rope["long_factor"], rope["short_factor"]
    config["original_max_position_embeddings"] = rope["original_max_position_embeddings"] = 128
    model = edited_copy(MODELS / "phi3", tmp_path, {"config.json": config})

    assert largest_error(model, case_of("phi3"), max_model_len=128) < 1e-3
    assert "LongRoPE" not in caplog.text
    assert largest_error(model, case_of("phi3"), max_model_len=129) > 0.1
    assert "set --max-model-len 128" in caplog.text


def test_learned_positions_cannot_be_extended(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    length = read_json(MODELS / "gpt2/config.json")["n_positions"]
    with pytest.raises(CheckpointError, match="n_positions"):
        LLM(MODELS / "gpt2", max_model_len=length + 1)


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("gpt-oss", "swiglu_alpha", 1.0),
        ("glm4-moe", "n_group", 5),
        ("glm4-moe", "scoring_func", "softmax"),
        ("glm4-moe", "n_shared_experts", -1),
        ("granite", "logits_scaling", 0),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(model, key, value):
    with pytest.raises(CheckpointError, match=key):
        LLM(MODELS / model, hf_overrides={key: value})
