import math
import random

import numpy
import pytest

from graft import LoRARequest, SamplingParams
from graft.runtime.repetition import RepetitionDetector
from graft.types.sampling_params import RepetitionDetectionParams


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": math.nan},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 1.1},
        {"repetition_penalty": math.inf},
        {"presence_penalty": 10**400},
        {"seed": 2**64},
        {"max_tokens": 10**5000},
        {"min_tokens": 17},
        {"logprobs": -2},
        {"stop": [""]},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": []},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: math.nan}},
        {"bad_words": [""]},
        {"logprob_token_ids": range(129)},
        {"thinking_token_budget": -2},
        {"truncate_prompt_tokens": 0},
        {"structured_outputs": {"regex": "a"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_value_is_named(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} "):
        SamplingParams(**fields)


def test_values_take_one_form():
    biases = {"5": -math.inf, 6: 250}
    params = SamplingParams(seed=-1, stop="a", logit_bias=biases, stop_token_ids=numpy.arange(2))
    assert (params.seed, params.stop, params.stop_token_ids) == (None, ["a"], [0, 1])
    assert params.logit_bias == {5: -100, 6: 100}


def test_repetition_is_noticed_exactly_when_the_end_is_copies_of_a_pattern():
    rng = random.Random(1)
    for _ in range(200):
        low, count = rng.randint(0, 2), rng.randint(2, 3)
        detector, tokens = RepetitionDetector(RepetitionDetectionParams(3, low, count)), []
        for _ in range(12):
            tokens.append(rng.randrange(2))
            sizes = [size for size in range(max(1, low), 4) if size <= len(tokens)]
            repeats = any(tokens[-size * count :] == tokens[-size:] * count for size in sizes)
            assert detector.push(tokens[-1]) == repeats


def test_an_adapter_id_starts_at_one():
    with pytest.raises(ValueError, match="lora_int_id"):
        LoRARequest("name", 0, "path")
