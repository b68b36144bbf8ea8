"""Each test plants one fault in a sound fixture, and expects the finding for it."""

import json
import logging
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
from repack import FORMATS, narrowed, read_tensors, repack
from safetensors.numpy import load_file, save_file
from stub_hub import StubHub, files_of
from support import (
    ADAPTERS,
    FIXTURES,
    LLAMA,
    MODELS,
    ROOT,
    edited_copy,
    read_json,
    reference_cases,
    run_graft,
)

from bench.models.tensor_files import write_tensors
from graft import EngineArgs
from graft.commands.check import command
from graft.commands.check.findings import ERRORS, WARNINGS
from graft.commands.check.reading import Passage, read
from graft.commands.main import parse_args
from graft.runtime.loading import load_model

AWQ, R8 = MODELS / "llama-awq", ADAPTERS / "llama-r8"
WEIGHTS, LORA = "model.safetensors", "adapter_model.safetensors"
UP = "model.layers.1.mlp.up_proj"
TRAINED = os.environ.get("GRAFT_TRAINED_MODEL")


@pytest.fixture
def screen(capsys, caplog):
    caplog.set_level(logging.ERROR, "graft")  # which puts the level back afterwards

    def run(*words):
        status = command.run(parse_args(["check", *map(str, words), "--num-threads", "1"]))
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def check(screen):
    def run(*words):
        status, text = screen(*words, "--json")
        report = json.loads(text, parse_constant=pytest.fail)
        assert status == (report["verdict"] == "error")
        return report

    return run


def found(report):
    """Every model here has random weights, and so is near chance."""
    return [(f["code"], f["subject"]) for f in report["findings"] if f["code"] != "near-chance"]


def with_config(source, folder, quantization=None, without=(), **fields):
    config = read_json(source / "config.json") | fields
    if quantization:
        config["quantization_config"] |= quantization
    config = {key: value for key, value in config.items() if key not in without}
    return edited_copy(source, folder, {"config.json": config})


def with_tensors(source, folder, edit, file=WEIGHTS):
    edited_copy(source, folder, {})
    tensors = load_file(source / file)
    edit(tensors)
    save_file(tensors, folder / file)
    return folder


def test_a_sound_model_is_described(check):
    report = check(AWQ)
    assert (report["verdict"], found(report)) == ("warning", [])
    assert [finding["code"] for finding in report["findings"]] == ["near-chance"]
    checkpoint = report["checkpoint"]
    packed, plain = checkpoint["formats"]
    assert (checkpoint["family"], packed["format"]) == ("llama", "AWQ 4-bit, groups of 64")
    assert packed["num_parameters"] == 2 * 128 * (128 + 64 + 64 + 128 + 3 * 256)
    assert (packed["modules"]["q_proj"], plain["modules"]) == (2, {"embed_tokens": 1, "lm_head": 1})
    stored = sum(tensor.nbytes for tensor in load_file(AWQ / WEIGHTS).values())
    assert checkpoint["memory"]["stored_bytes"] == stored
    assert checkpoint["memory"]["sequence_bytes"] == 1024 * 2 * 2 * 64 * 2  # layers, K and V, F16
    assert list(report["fast_path"]["errors"]) == ["embedding", "layer 0", "layer 1", "head"]
    assert report["fast_path"]["first_departure"] is None


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3.5-moe-gptq", "llama4", "gemma4-moe", "internvl-fp8"),
        *("gpt2", "phi3", "gpt-oss-mxfp4", "deepseek-v3", "lfm2", "nemotron-h"),
    ],
)
def test_other_families_pass(check, name):
    report = check(MODELS / name)
    assert report["verdict"] == "warning", report["findings"]
    assert report["fast_path"]["kl"] < 0.05


@pytest.mark.parametrize("form", FORMATS)
def test_static_reads_no_value(check, tmp_path, form):
    repack(MODELS / "llama4-text", tmp_path, form)
    sound = check(tmp_path, "--static")
    data = (tmp_path / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    (tmp_path / WEIGHTS).write_bytes(data[:end].ljust(len(data), b"\xff"))
    spoilt = check(tmp_path, "--static")
    assert (sound["verdict"], spoilt["verdict"]) == ("ok", "ok")
    assert spoilt["checkpoint"]["formats"] == sound["checkpoint"]["formats"]
    assert check(tmp_path)["verdict"] == "error"


def test_perplexity_is_that_of_transformers():
    case = reference_cases("llama")[0]
    model = load_model(EngineArgs(LLAMA, dtype="float32", num_threads=1))
    reading = read(model, Passage(case["prompt"][:5], case["prompt"][5:]))
    expected = math.exp(-np.mean(case["prompt_logprobs"][4:]))
    assert reading.perplexity == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("mode", [[], ["--static"]])
class TestFaultsThatHeadersShow:
    def test_missing_scales(self, check, tmp_path, mode):
        def drop(tensors):
            del tensors[f"{UP}.scales"], tensors["model.layers.1.mlp.down_proj.scales"]

        report = check(with_tensors(AWQ, tmp_path, drop), *mode)
        assert found(report) == [("missing-tensor", f"{UP}.scales")]
        assert "1 more" in report["findings"][0]["message"]

    def test_an_extra_tensor(self, check, tmp_path, mode):
        folder = with_tensors(AWQ, tmp_path, lambda t: t.update(stray=np.zeros(2, "f4")))
        assert found(check(folder, *mode)) == [("extra-tensor", "stray")]

    def test_a_cut_shard_and_a_lost_one(self, check, tmp_path, mode):
        tensors = load_file(AWQ / WEIGHTS)
        shard_of = {name: f"model-{int('layers.1' in name)}.safetensors" for name in tensors}
        index = {"model.safetensors.index.json": {"weight_map": shard_of}}
        edited_copy(AWQ, tmp_path, {WEIGHTS: None, **index})
        for shard in set(shard_of.values()):
            save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, tmp_path / shard)
        last = tmp_path / "model-1.safetensors"
        os.truncate(last, last.stat().st_size - 1000)
        assert found(check(tmp_path, *mode)) == [("truncated-file", last.name)]
        last.unlink()
        assert found(check(tmp_path, *mode)) == [("missing-file", last.name)]

    def test_a_wrong_group_size(self, check, tmp_path, mode):
        report = check(with_config(AWQ, tmp_path, {"group_size": 32}), *mode)
        assert found(report) == [("config-mismatch", "model.layers.0.self_attn.q_proj.scales")]
        assert "groups of 32" in report["findings"][0]["message"]

    def test_a_family_that_graft_does_not_run(self, check, tmp_path, mode):
        report = check(with_config(LLAMA, tmp_path, model_type="bloom"), *mode)
        assert (found(report), report["checkpoint"]) == ([("unsupported", "model_type")], None)

    def test_a_wrong_tokenizer(self, check, mode):
        smaller, larger = MODELS / "qwen3-moe", LLAMA
        too_large = check(smaller, "--tokenizer", larger, *mode)
        assert found(too_large) == [("tokenizer-mismatch", "tokenizer")]
        other_ends = check(larger, "--tokenizer", smaller, *mode)
        assert found(other_ends) == [("tokenizer-doubtful", "tokenizer")]

    def test_no_tokenizer(self, check, tmp_path, mode):
        report = check(edited_copy(LLAMA, tmp_path, {"tokenizer.json": None}), *mode)
        assert found(report) == [("tokenizer-unreadable", "tokenizer")]

    def test_an_omitted_flag_beside_a_stored_head(self, check, tmp_path, mode):
        report = check(with_config(LLAMA, tmp_path, without=["tie_word_embeddings"]), *mode)
        assert found(report) == [("head-tying", "tie_word_embeddings")]
        assert "tie_word_embeddings = false" in report["checkpoint"]["assumed"]

    def test_an_adapter_of_zeros(self, check, tmp_path, mode):
        def untrain(tensors):
            tensors.update({k: np.zeros_like(v) for k, v in tensors.items() if "lora_B" in k})

        folder = with_tensors(R8, tmp_path, untrain, LORA)
        report = check(LLAMA, "--lora-modules", f"a={folder}", *mode)
        assert found(report) == [("adapter-no-effect", str(folder))]

    def test_an_adapter_for_another_model_beside_a_sound_one(self, check, mode):
        other = ADAPTERS / "llama-odd-r3"
        report = check(LLAMA, "--lora-modules", f"bad={other}", f"good={R8}", *mode)
        ((code, tensor),) = found(report)
        assert (code, report["findings"][0]["adapter"]) == ("adapter-mismatch", "bad")
        assert "lora_A" in tensor
        good = report["adapters"][1]
        assert (good["rank"], good["lora_modules"]["q_proj"], good["is_rescaled"]) == (8, 2, False)
        assert good["kl"] is None if mode else good["kl"] > 0.1


@pytest.mark.parametrize("tensor", [f"{UP}.scales", "model.norm.weight", "lm_head.weight"])
def test_a_nan(check, tmp_path, tensor):
    folder = with_tensors(AWQ, tmp_path, lambda tensors: tensors[tensor].put(3, np.nan))
    assert found(check(folder)) == [("not-finite", tensor)]


def test_finite_weights_that_overflow(check, tmp_path):
    tensors = read_tensors(LLAMA)
    tensors["model.norm.weight"][:] = 3e38
    write_tensors(edited_copy(LLAMA, tmp_path, {}) / WEIGHTS, tensors)
    assert found(check(tmp_path)) == [("output-not-finite", str(tmp_path))]


def test_values_too_large_for_the_fast_cache_depart_at_their_layer(check, tmp_path):
    tensors = read_tensors(LLAMA)
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 2.0**24
    tensors["model.layers.1.self_attn.o_proj.weight"] /= 2.0**24
    write_tensors(edited_copy(LLAMA, tmp_path, {}) / WEIGHTS, tensors)
    assert ("fast-path-departs", "layer 1") in found(check(tmp_path))


def test_a_tied_config_is_wrong_only_if_the_head_differs(check, tmp_path):
    with_config(LLAMA, tmp_path, tie_word_embeddings=True)
    assert found(check(tmp_path)) == [("head-tying", "tie_word_embeddings")]
    tensors = {name: narrowed(values) for name, values in read_tensors(LLAMA).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    write_tensors(tmp_path / WEIGHTS, tensors)
    assert found(check(tmp_path)) == []


def test_internvl_needs_the_flag_beside_its_decoder(check, tmp_path):
    source = MODELS / "internvl-fp8"
    decoder = read_json(source / "config.json")["llm_config"]
    decoder.pop("tie_word_embeddings", None)
    report = check(with_config(source, tmp_path, llm_config=decoder), "--static")
    assert ("head-tying", "llm_config.tie_word_embeddings") in found(report)


def test_settings_that_vllm_reads_otherwise(check, tmp_path, monkeypatch):
    monkeypatch.setattr("repack.FP8_BLOCK", (128, 128))
    repack(LLAMA, tmp_path / "fp8", "fp8")
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    unstated = {"weight_block_size": None}
    folder = with_config(tmp_path / "fp8", tmp_path / "edited", unstated, rope_parameters=rope)
    assert found(check(folder, "--static")) == [
        ("servers-differ", "quantization_config.weight_block_size"),
        ("servers-differ", "rope_parameters"),
    ]


def mislabelled_gptq(source, folder):
    repack(source, folder / "v2", "gptq")
    return folder / "v2", with_config(folder / "v2", folder / "v1", {"checkpoint_format": "gptq"})


def test_gptq_under_the_wrong_version(check, tmp_path):
    right, wrong = mislabelled_gptq(LLAMA, tmp_path)
    assert found(check(right)) == []
    assert found(check(wrong)) == [("gptq-version", "model.layers.0.self_attn.q_proj.qzeros")]
    as_v2 = {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}
    folder = with_config(MODELS / "llama-gptq", tmp_path / "reverse", as_v2)
    (folder / "quantize_config.json").unlink(missing_ok=True)
    assert [code for code, _ in found(check(folder))] == ["gptq-version"]


@pytest.mark.skipif(not TRAINED, reason="set GRAFT_TRAINED_MODEL to a small trained model's folder")
def test_a_trained_model_talks_sense_unless_a_fault_is_planted(check, tmp_path):
    right, wrong = mislabelled_gptq(Path(TRAINED), tmp_path)
    report = check(right)
    assert (report["verdict"], report["findings"]) == ("ok", [])
    assert [finding["code"] for finding in check(wrong)["findings"]] == ["gptq-version"]

    tokenizer = read_json(right / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    plain = list(vocabulary)[300:-300]
    vocabulary.update(zip(plain, [vocabulary[token] for token in plain[::-1]], strict=True))
    shuffled = edited_copy(right, tmp_path / "shuffled", {"tokenizer.json": tokenizer})
    assert [finding["code"] for finding in check(shuffled)["findings"]] == ["near-chance"]


@pytest.mark.parametrize(
    ("flags", "code", "is_rescaled"),
    [
        (["--lora-base-model", LLAMA], "adapter-rescaled", True),
        (["--lora-base-model", LLAMA, "--lora-rebase", "off"], "adapter-maybe-rescaled", None),
        (["--static"], "adapter-maybe-rescaled", None),
        ([], "adapter-maybe-rescaled", None),
    ],
)
def test_an_adapter_on_a_rescaled_checkpoint(check, flags, code, is_rescaled):
    report = check(AWQ, *flags, "--lora-modules", f"a={R8}")
    assert found(report) == [(code, str(R8))]
    assert report["adapters"][0]["is_rescaled"] is is_rescaled


def test_an_adapter_whose_alpha_silences_it(check, tmp_path):
    config = read_json(R8 / "adapter_config.json") | {"lora_alpha": 1e-9}
    edited_copy(R8, tmp_path, {"adapter_config.json": config})
    report = check(LLAMA, "--lora-modules", f"a={tmp_path}")
    assert found(report) == [("adapter-no-effect", str(tmp_path))]


def test_every_kind_of_adapter_in_a_folder_is_tried(check, tmp_path):
    for name in ("alora", "classifier", "added-tokens"):
        edited_copy(FIXTURES / "peft" / name, tmp_path / name, {})
    report = check(LLAMA, "--lora-dir", tmp_path)
    added, alora, classifier = report["adapters"]
    assert found(report) == []
    assert min(alora["kl"], added["kl"]) > 0.001
    assert classifier["num_labels"] > 1


def test_static_fetches_only_headers_from_a_hub(tmp_path):
    files = files_of(AWQ)
    cut = files | {"4bit.safetensors": files[WEIGHTS][:-1]}
    del cut[WEIGHTS]
    with StubHub({"o/sound": {"main": files}, "o/cut": {"main": cut}}) as hub:
        sound, broken = (
            run_graft("check", name, "--static", **hub.environment(tmp_path))
            for name in ("o/sound", "o/cut")
        )
    assert (sound.returncode, broken.returncode) == (0, 1), sound.stdout + sound.stderr
    assert sound.stdout.startswith("PASS  o/sound: nothing is wrong")
    assert "truncated-file: 4bit.safetensors" in broken.stdout
    assert "graft-check-" not in broken.stdout
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    header_end = 8 + int.from_bytes(files[WEIGHTS][:8], "little")
    assert sum(size for _, size in hub.ranges) == 2 * header_end


def test_the_screen_puts_the_verdict_first_and_names_stay_text(screen, tmp_path):
    folder = with_tensors(AWQ, tmp_path, lambda t: t.update({"\x1b[2Jx": np.zeros(2, "f4")}))
    status, text = screen(folder, "--lora-modules", "\x1b[31m=nowhere/at/all")
    assert status == 1
    assert re.match(r"FAIL  \S+:\s+2\s+errors\.\n", text)
    assert "\x1b" not in text
    assert "extra-tensor: \\x1b[2Jx" in text


def test_the_manual_lists_every_code():
    page = (ROOT / "docs/reference/check.md").read_text().partition("`--json`")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", page, re.MULTILINE))
    assert sorted(re.findall("`([a-z-]+)`", first_cells)) == sorted([*ERRORS, *WARNINGS])
