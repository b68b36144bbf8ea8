"""Speculation may change how many steps an answer takes, and nothing else."""

import json
import logging
import re

import httpx
import pytest
from stub_hub import StubHub, files_of
from support import (
    ADAPTERS,
    FIXTURES,
    LLAMA,
    MODELS,
    Server,
    edited_copy,
    read_json,
    scrape,
    serve_process,
)

from graft import LLM, LoRARequest, SamplingParams
from graft.args.engine import EngineArgs
from graft.commands.main import parse_args
from graft.errors import OptionError
from graft.types.sampling_params import StructuredOutputsParams

DRAFTS = FIXTURES / "drafts"
NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2}
# It ends with the tokens that switch the aLoRA on.
PROMPT = {"prompt_token_ids": [64, 65, 66] * 12 + [7, 201, 33]}
# Among so few tokens, an output repeats itself often but not always.
FEW = {"allowed_token_ids": [64, 65, 66], "max_tokens": 60, "logprobs": 2, "seed": 1}


@pytest.fixture(scope="module")
def guessing():
    return LLM(LLAMA, speculative_config=NGRAM | {"prompt_lookup_max": 4}, num_threads=1)


def answers(llm, params, adapter=None):
    lora = adapter and LoRARequest(adapter.name, 1 + len(adapter.name), adapter)
    return llm.generate(PROMPT, params, lora_request=lora, use_tqdm=False)[0].outputs


@pytest.mark.parametrize(
    ("fields", "adapter"),
    [
        ({"temperature": 0}, ADAPTERS / "llama-r8"),
        ({"temperature": 0}, FIXTURES / "peft/alora"),
        ({"n": 2, "top_p": 0.9, "prompt_logprobs": 1}, None),
        ({"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.3}, None),
        ({"stop_token_ids": [66], "min_tokens": 41, "logit_bias": {66: 100}}, None),
    ],
)
def test_no_output_changes(llm, guessing, fields, adapter):
    before = guessing._model.engine.stats()
    params = SamplingParams(**FEW, **fields)
    assert answers(guessing, params, adapter) == answers(llm, params, adapter)
    after = guessing._model.engine.stats()
    assert after.num_accepted_tokens_per_position[0] > before.num_accepted_tokens_per_position[0]


def test_texts_that_stop_or_steer_an_output_act_alike(llm, guessing):
    [free] = answers(llm, SamplingParams(**FEW))
    for fields in (
        {"stop": free.text[30:40]},
        {"bad_words": [free.text[30:33]]},
        {
            "structured_outputs": StructuredOutputsParams(regex="[ab]{30}"),
            "allowed_token_ids": None,
        },
    ):
        params = SamplingParams(**FEW | fields)
        assert answers(guessing, params) == answers(llm, params) != [free]


@pytest.mark.parametrize(
    "flags",
    [
        '--speculative-config {"method":"ngram","num_speculative_tokens":3}',
        "-sc.method ngram --speculative_config.num-speculative-tokens 3",
        "--spec-method ngram --spec-tokens 3",
        "--speculative-model [ngram] --num-speculative-tokens 3 --ngram-prompt-lookup-max 4",
    ],
)
def test_every_spelling_of_the_flag_is_read(flags):
    config = EngineArgs.from_cli_args(parse_args(["serve", "m", *flags.split()])).speculative_config
    assert config["num_speculative_tokens"] == 3
    assert "ngram" in config.get("method", config.get("model"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"speculative_config": NGRAM | {"num_speculative_tokens": 0}}, "tokens' is 0"),
        ({"speculative_config": NGRAM | {"prompt_lookup_max": 1}}, "above prompt_lookup_max"),
        ({"speculative_config": NGRAM | {"prompt_lookup_max": "many"}}, "whole number"),
        ({"speculative_config": NGRAM, "spec_tokens": 2}, "spec_tokens"),
        ({"speculative_config": "ngram"}, "JSON"),
    ],
)
def test_a_bad_value_is_named(arguments, words):
    with pytest.raises(OptionError, match=words):
        LLM(LLAMA, **arguments)


@pytest.mark.parametrize(
    ("config", "words", "num_positions"),
    [
        ({"method": "medusa", "model": "a/b"}, "'medusa'", 0),
        ({"method": "eagle3", "model": "a/b"}, "'a/b' is not a folder", 0),
        ({"method": "eagle3"}, "'model' is missing", 0),
        ({"model": str(LLAMA), "num_speculative_tokens": 0}, "tokens' is 0", 0),
        ({"model": str(LLAMA), "quantization": "magic"}, "magic", 0),
        ({"method": "mtp"}, "'llama', but graft runs only the MTP heads of qwen3_5", 0),
        ({"model": str(DRAFTS / "eagle3-safeailab")}, "trained for this model", 0),
        (NGRAM | {"disable_by_batch_size": 8}, "'disable_by_batch_size' has no effect", 5),
    ],
)
def test_what_cannot_be_done_gets_a_warning(config, words, num_positions, caplog):
    with caplog.at_level(logging.WARNING):
        stats = LLM(LLAMA, speculative_config=config)._model.engine.stats()
    assert words in caplog.text
    assert len(stats.num_accepted_tokens_per_position) == num_positions


def test_a_draft_with_another_tokenizer_is_refused(tmp_path, caplog):
    tokenizer = read_json(LLAMA / "tokenizer.json")
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocab, reversed(vocab.values()), strict=True))
    draft = edited_copy(LLAMA, tmp_path, {"tokenizer.json": tokenizer})
    llm = LLM(LLAMA, speculative_config={"model": str(draft)})
    assert "has another vocabulary" in caplog.text
    assert not llm._model.engine.stats().num_accepted_tokens_per_position


def test_a_draft_comes_from_the_hub_and_is_quantized_as_asked(tmp_path):
    config = {"model": "open/draft", "revision": "v2", "quantization": "fp8", "adaptive": False}
    flags = ["-sc", json.dumps(config)]
    with (
        StubHub({"open/draft": {"v2": files_of(LLAMA)}}) as hub,
        serve_process(LLAMA, *flags, **hub.environment(tmp_path)) as (_, url, log),
    ):
        body = {"prompt": "a", "max_tokens": 100, "temperature": 0, "ignore_eos": True}
        httpx.post(f"{url}/v1/completions", json=body, trust_env=False)
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    assert "Drafts of up to 5 tokens" in log
    drafted, accepted = (
        float(re.search(rf"num_{kind}_tokens_total{{.*}} (.*)", metrics)[1])
        for kind in ("draft", "accepted")
    )
    assert 0 < accepted < drafted  # an exact copy would always be right


@pytest.mark.parametrize("quantization", [None, "bitsandbytes"])
def test_the_head_in_a_checkpoint_drafts_for_its_adapters(quantization, tmp_path, caplog):
    """As published, the head's tensors are in the index, and stay BF16 beside quantized ones."""
    model = MODELS / ("qwen3.5-moe" if quantization else "qwen3.5-moe-gptq")
    options = {"quantization": quantization, "num_threads": 1}
    config = {"method": "qwen3_5_mtp", "adaptive": False}
    plain = LLM(model, speculative_config=config, **options)
    assert "no tensor of an MTP head ('mtp.*')" in caplog.text

    shards = {"a.safetensors": model, "mtp.safetensors": DRAFTS / "mtp-qwen3.5-moe"}
    files = {name: (folder / "model.safetensors").read_bytes() for name, folder in shards.items()}
    weight_map = {
        key: name
        for name, data in files.items()
        for key in json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        if key != "__metadata__"
    }
    files |= {"model.safetensors": None, "model.safetensors.index.json": {"weight_map": weight_map}}
    guessing = LLM(edited_copy(model, tmp_path, files), speculative_config=config, **options)
    params, adapter = SamplingParams(**FEW, n=2), ADAPTERS / "qwen3.5-moe-all"
    assert answers(guessing, params, adapter) == answers(plain, params, adapter)
    assert guessing._model.engine.stats().num_accepted_tokens_per_position[0] > 0


def test_the_metrics_account_for_every_token(server):
    assert scrape(server)("vllm:spec_decode_num_drafts_total") is None
    with Server(LLAMA, "--spec-method", "ngram", "-sc.prompt_lookup_min", "2") as guessing:
        guessing.complete(prompt="a", **FEW)
        total = scrape(guessing)
    drafts, drafted, accepted = (
        total(f"vllm:spec_decode_num_{name}_total", model_name="base")
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < accepted < drafted <= 5 * drafts
    assert total("vllm:iteration_tokens_total_count") + accepted == FEW["max_tokens"]
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert sum(total(by_position, position=str(i)) for i in range(5)) == accepted
