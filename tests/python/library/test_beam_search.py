import pytest
from PIL import Image
from support import ADAPTERS, FIXTURES, LLAMA, MODELS, read_json

from graft import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from graft.beam_search import BeamSearchOutput
from graft.sampling_params import BeamSearchParams

CASES = read_json(FIXTURES / "searches.json")["cases"]
PARAMS = [one["params"] for one in CASES if not one["adapter"]]


@pytest.fixture(scope="module")
def exact():
    return LLM(LLAMA, dtype="float32")


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("params", [one for one in PARAMS if "stop_token_ids" not in one])
def test_the_sequences_are_the_best_under_transformers(exact, params, limit):
    cases = [case for case in CASES if case["params"] == params]
    loras = [(name := c["adapter"]) and LoRARequest(name, 1, ADAPTERS / name) for c in cases]
    prompts = [{"prompt_token_ids": case["prompt"]} for case in cases]
    outputs = exact.beam_search(prompts, BeamSearchParams(**params), loras, concurrency_limit=limit)
    for case, lora, output in zip(cases, loras, outputs, strict=True):
        assert isinstance(output, BeamSearchOutput)
        for found, wanted in zip(output.sequences, case["sequences"], strict=True):
            assert (found.tokens, found.lora_request) == (case["prompt"] + wanted["tokens"], lora)
            assert found.cum_logprob == pytest.approx(wanted["logprob"], abs=1e-3)
            each = zip(found.logprobs, wanted["tokens"], strict=True)
            assert sum(at[token].logprob for at, token in each) == pytest.approx(found.cum_logprob)
            assert found.text == exact.get_tokenizer().decode(
                found.tokens, skip_special_tokens=True
            )


def test_one_beam_is_greedy_decoding_with_an_image_on_a_recurrent_model():
    llm = LLM(MODELS / "qwen3.5")
    image = Image.open(FIXTURES / "images/wide.png")
    text = "<|vision_start|><|image_pad|><|vision_end|>a"
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    (greedy,) = llm.generate(prompt, params, use_tqdm=False)
    (beam,) = llm.beam_search([prompt], BeamSearchParams(1, 4, ignore_eos=True))[0].sequences
    assert beam.tokens == greedy.prompt_token_ids + greedy.outputs[0].token_ids
    assert beam.cum_logprob == greedy.outputs[0].cumulative_logprob


def test_there_are_no_more_sequences_than_the_allowed_tokens_make(exact):
    (output,) = exact.beam_search(["a"], BeamSearchParams(4, 1, allowed_token_ids=[7, 8]))
    assert sorted(one.tokens[-1] for one in output.sequences) == [7, 8]


@pytest.mark.parametrize(
    "fields",
    [
        {"beam_width": 0},
        {"beam_width": 65},
        {"max_tokens": None},
        {"length_penalty": float("nan")},
        {"structured_outputs": StructuredOutputsParams(regex="a")},
    ],
)
def test_a_bad_parameter_is_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        BeamSearchParams(**{"beam_width": 2, "max_tokens": 2} | fields)
