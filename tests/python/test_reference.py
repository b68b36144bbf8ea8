"""Every file in tests/fixtures/expected, which transformers and PEFT wrote, through LLM."""

import pytest
from support import ADAPTERS, FIXTURES, MODELS, edited_copy, read_json

from graft import LLM, LoRARequest, SamplingParams

EXPECTED = {path.stem: read_json(path) for path in sorted(FIXTURES.glob("expected/*.json"))}
# (largest, mean) error of a logprob. In float32 only the order of sums differs. The fast path
# rounds the cache to 16 bits, and a quantized model's activations to 8.
FLOAT32 = (1e-3, 1e-4)
FAST = (0.1, 0.02)
FAST_QUANTIZED = (0.5, 0.1)


def logprob_errors(case, output):
    sample = output.outputs[0]
    assert sample.token_ids == case["greedy"]
    assert output.prompt_logprobs[0] is None
    positions = output.prompt_logprobs[1:] + sample.logprobs
    tokens = case["prompt"][1:] + case["greedy"]
    wanted = case["prompt_logprobs"] + case["greedy_logprobs"]
    return [abs(p[t].logprob - w) for p, t, w in zip(positions, tokens, wanted, strict=True)]


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("name", EXPECTED)
def test_matches_transformers_and_peft(name, dtype, tmp_path):
    expected = EXPECTED[name]
    cases, folder = expected["cases"], MODELS / expected["model"]
    if expected["config"]:
        folder = edited_copy(folder, tmp_path, {"config.json": expected["config"]})
    outputs = LLM(folder, dtype=dtype).generate(
        [{"prompt_token_ids": case["prompt"]} for case in cases],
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
    is_quantized = "quantization_config" in read_json(folder / "config.json")
    largest, mean = FLOAT32 if dtype == "float32" else FAST_QUANTIZED if is_quantized else FAST
    for case, output in zip(cases, outputs, strict=True):
        errors = logprob_errors(case, output)
        assert max(errors) <= largest, case["adapter"]
        assert sum(errors) / len(errors) <= mean, case["adapter"]
