"""A GGUF file with its own tokenizer, through the server and the commands."""

import json
import shutil
from pathlib import Path

import pytest
from gguf_cases import cases_of, rewrite, split
from gguf_patches import unpack
from gguf_vocabularies import CONTROL, NORMAL, USER_DEFINED, byte_level
from stub_hub import StubHub
from support import ADAPTERS, LLAMA, TOKENIZERS, Server, read_json, run_graft, write_files

from graft import LLM, EngineArgs, _core
from graft.runtime.loading import load_text_assets
from graft.text.chat_template import load_chat_template

NAME, R8 = "llama+q4_k_m", ADAPTERS / "llama-r8"
HELLO = [{"role": "user", "content": "The miller's boat"}]
KEY = "tokenizer.ggml."


def with_metadata(file, keys):
    return rewrite(file, lambda metadata, _: metadata.update(keys))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tiny Llama in Q4_K_M, with its tokenizer as the converter would store it."""
    stored = read_json(LLAMA / "tokenizer.json")
    added = {token["content"]: token["id"] for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    keys = {
        f"{KEY}model": "gpt2",
        f"{KEY}pre": "gpt-2",
        f"{KEY}tokens": tokens,
        f"{KEY}token_type": [CONTROL if token in added else NORMAL for token in tokens],
        f"{KEY}merges": list(map(" ".join, stored["model"]["merges"])),
        f"{KEY}add_bos_token": True,
        "tokenizer.chat_template": load_chat_template(LLAMA, {}).default_source,
        "general.sampling.top_k": 1,
    }
    return with_metadata(unpack(NAME, tmp_path_factory.mktemp("gguf")), keys)


def test_it_is_served_as_its_original_is(model, server):
    flags = ["--load-format", "gguf", "--quantization", "gguf", "--dtype", "float32"]
    case = next(case for case in cases_of(NAME) if case["adapter"] == R8.name)
    with Server(model, *flags, "--lora-modules", f"a={R8}") as served:
        for body in ({"messages": HELLO}, {"prompt": "12 rivers<|eot_id|>"}):
            ours, theirs = (
                one.http.post("/tokenize", json=body).json() for one in (served, server)
            )
            assert ours["tokens"] == theirs["tokens"]
        assert {*served.engine.info.eos_token_ids} >= {*server.engine.info.eos_token_ids}
        assert served.model.defaults.values == {"top_k": 1}

        reply = served.complete(model="a", prompt=case["prompt"], echo=True, logprobs=0)
        found = reply["logprobs"]["token_logprobs"][1 : len(case["prompt"])]
        assert found == pytest.approx(case["prompt_logprobs"], abs=1e-3)
        choice = {"choice": ["miller", "river"]}
        reply = served.post("chat/completions", messages=HELLO, structured_outputs=choice)
        assert reply["choices"][0]["message"]["content"] in choice["choice"]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ({"<|im_end|>": CONTROL, "<|end|>": USER_DEFINED, "<|user|>": CONTROL}, [0, 1]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, [1, 2]),
        ({"</s>": USER_DEFINED, "<end_of_turn>": CONTROL, "<eos>": NORMAL}, [1]),
    ],
)
def test_tokens_that_end_a_turn_are_found_by_their_texts(added, ends, tmp_path):
    keys = {"tokens": [*added], "token_type": [*added.values()], "eos_token_id": 9}
    file = with_metadata(unpack("llama", tmp_path), {KEY + k: v for k, v in keys.items()})
    engine = _core.Engine(EngineArgs(file, num_threads=1).engine_options(file))
    assert engine.info.eos_token_ids == [9, *ends]


def test_a_given_config_brings_its_sampling_defaults(model, tmp_path):
    shutil.copy(LLAMA / "config.json", tmp_path)
    write_files(tmp_path, {"generation_config.json": {"top_k": 7}})
    assert LLM(model, hf_config_path=tmp_path).get_default_sampling_params().top_k == 7


def test_an_adapters_tokenizer_gets_the_class_that_transformers_gives_the_family(tmp_path):
    expected = read_json(TOKENIZERS / "expected-ids.json")
    case = expected["scripts-granite"]
    files = {"tokenizer.json": (TOKENIZERS / "scripts.json").read_bytes()}
    files["tokenizer_config.json"] = case["write"]["tokenizer_config.json"]
    file = with_metadata(unpack("granite", tmp_path), byte_level("refact"))
    assets, _ = load_text_assets(EngineArgs(file), file).load(write_files(tmp_path / "a", files))
    assert list(map(assets.tokenizer.encode, expected["texts"])) == case["ids"]


def test_a_static_check_reads_only_the_headers_of_a_split_file_on_the_hub(model, tmp_path):
    parts = split(Path(shutil.copy(model, tmp_path / "m-Q4_K_M.gguf")), 12)
    files = {f"Q4_K_M/{part.name}": part.read_bytes() for part in parts}
    cut = {"m-Q4_0.gguf": model.read_bytes()[:-1000]}
    with StubHub({"o/m": {"main": files | cut}}) as hub:
        sound, broken = (
            run_graft("check", name, "--static", **hub.environment(tmp_path))
            for name in ("o/m", "o/m:Q4_0")
        )
    assert sound.stdout.startswith("PASS  o/m: nothing is wrong"), sound.stdout + sound.stderr
    assert "Q4_K:" in sound.stdout
    assert "truncated-file" in broken.stdout
    assert "graft-check-" not in broken.stdout
    assert hub.downloads == []
    assert len(hub.ranges) == len(parts) + 1


def test_compare_finds_the_rounding_of_the_tuned_kernels(model, tmp_path):
    prompts = write_files(tmp_path, {"prompts.txt": "The miller\nA boat\n"}) / "prompts.txt"
    flags = ["--adapter", R8, "--prompts", prompts, "--chat", "--num-threads", 1, "--json"]
    result = run_graft("compare", model, model, "--flags-a", "--dtype float32", *flags)
    assert result.returncode == 0, result.stderr
    assert 0 < json.loads(result.stdout)["kl"]["value"] < 0.05
