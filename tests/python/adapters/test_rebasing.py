"""llama-awq is AutoAWQ's copy of llama, so llama is the original of its adapters."""

import logging
import shutil
import socket

import httpx
import numpy as np
import pytest
from made_adapters import R8, WEIGHTS, cards, updatable_server, variant
from stub_hub import TOKEN, StubHub, files_of
from support import (
    LLAMA,
    LOOPBACK,
    MODELS,
    edited_copy,
    read_json,
    reference_cases,
    run_graft,
    serve_process,
)

from graft import (
    LLM,
    AdapterError,
    EngineArgs,
    HubError,
    LoRARequest,
    OptionError,
    SamplingParams,
    _core,
)
from graft.adapters import export
from graft.adapters.excerpt import write_excerpt
from graft.checkpoint.hub import Snapshot

AWQ = MODELS / "llama-awq"
CASE = next(case for case in reference_cases("llama") if case["adapter"] == R8.name)


def logprobs(adapter, model=AWQ, **arguments):
    (output,) = LLM(model, dtype="float32", **arguments).generate(
        {"prompt_token_ids": CASE["prompt"]},
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        lora_request=LoRARequest("a", 1, adapter),
        use_tqdm=False,
    )
    pairs = zip(output.prompt_logprobs[1:], CASE["prompt"][1:], strict=True)
    return [position[token].logprob for position, token in pairs]


@pytest.fixture
def stored():
    return logprobs(R8, lora_rebase="off")


@pytest.fixture
def moved(scale_cache):
    values = logprobs(R8, lora_base_model=LLAMA)
    shutil.rmtree(scale_cache)
    return values


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "graft")
    return caplog


def trained_on(folder, name):
    return variant(folder, base_model_name_or_path=name and str(name))


def test_moving_brings_awq_closer_to_what_peft_computes_on_the_original(stored, moved):
    def error(values):
        return np.abs(np.subtract(values, CASE["prompt_logprobs"])).mean()

    assert error(moved) < 0.9 * error(stored)


def test_the_flag_outranks_the_adapters_base_and_off_outranks_both(tmp_path, stored, moved):
    named, misnamed = trained_on(tmp_path / "a", LLAMA), trained_on(tmp_path / "b", "no/such")
    assert logprobs(named) == logprobs(misnamed, lora_base_model=LLAMA) == moved
    assert logprobs(named, lora_base_model=LLAMA, lora_rebase="off") == stored


def test_an_adapter_trained_on_the_served_checkpoint_is_left_alone(tmp_path, stored, log):
    copy = edited_copy(AWQ, tmp_path / "copy", {})
    assert logprobs(trained_on(tmp_path / "a", AWQ), lora_base_model=LLAMA) == stored
    assert logprobs(trained_on(tmp_path / "b", copy)) == stored
    assert "--lora-base-model" not in log.text


@pytest.mark.parametrize("base", [None, "llama", "/gone/llama", "not/cached", MODELS / "qwen2"])
def test_without_its_original_an_adapter_is_served_as_stored_with_a_warning(
    tmp_path, stored, log, base
):
    assert logprobs(trained_on(tmp_path, base)) == stored
    assert any(r.levelname == "WARNING" and "--lora-base-model" in r.message for r in log.records)


@pytest.mark.parametrize("model", ["llama", "llama-nf4", "llama-gptq"])
def test_a_method_that_never_rescales_needs_no_original(tmp_path, log, model):
    logprobs(R8, MODELS / model, lora_base_model=tmp_path)
    assert "Not rebased" in log.text
    assert "--lora-base-model" not in log.text


def test_an_original_that_cannot_be_read_fails_the_load(tmp_path):
    broken = edited_copy(LLAMA, tmp_path, {"model.safetensors": b"cut"})
    with pytest.raises(HubError, match=r"model.safetensors.*--lora-base-model.*--lora-rebase off"):
        logprobs(R8, lora_base_model=broken)
    with pytest.raises(OptionError, match="--lora-base-model"):
        LLM(AWQ, lora_base_model=tmp_path / "missing")
    with pytest.raises(OptionError, match="auto or off"):
        LLM(AWQ, lora_rebase="of")


def test_scales_are_fitted_once_and_again_only_for_a_reason(tmp_path, moved, log, scale_cache):
    original = edited_copy(LLAMA, tmp_path / "original", {})

    def fits(model=AWQ):
        log.clear()
        values = logprobs(R8, model, lora_base_model=original)
        assert (values == moved) == (model == AWQ)
        return "Fitting" in log.text

    assert (fits(), fits()) == (True, False)
    (file,) = scale_cache.iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        file.write_bytes(damaged)
        assert (fits(), fits()) == (True, False)
    assert fits(MODELS / "llama-nvfp4")
    shutil.copyfile(LLAMA / "model.safetensors", original / "model.safetensors")
    assert fits()
    shutil.rmtree(scale_cache)
    scale_cache.write_text("not a folder")
    assert fits()
    assert "cannot be cached" in log.text


def test_the_log_and_the_list_of_models_say_what_was_moved(tmp_path, log):
    bases = {"a": LLAMA, "b": LLAMA, "c": AWQ}
    modules = [f"{name}={trained_on(tmp_path / name, base)}" for name, base in bases.items()]
    with updatable_server("--lora-modules", *modules, model=AWQ) as server:
        listed = cards(server)
    assert [card["rebased"] for card in listed.values()] == [True, True, False]
    assert all(card["rebase_note"] in log.text for card in listed.values())
    assert log.text.count("Fitting") == 1


@pytest.fixture
def hub():
    repos = {
        "gated/llama": {"main": files_of(LLAMA)},
        "open/llama": {"main": files_of(LLAMA)},
        "open/pickled": {"main": {"config.json": (LLAMA / "config.json").read_bytes()}},
    }
    with StubHub(repos) as stub:
        yield stub


def test_a_hub_original_is_read_in_parts_once_and_then_serves_offline(hub, tmp_path, moved):
    flags = ["--dtype", "float32", "--lora-modules", f"a={trained_on(tmp_path, 'gated/llama')}"]
    body = {"model": "a", "prompt": CASE["prompt"], "max_tokens": 0, "echo": True, "logprobs": 0}

    def served(**variables):
        with serve_process(AWQ, *flags, **hub.environment(tmp_path) | variables) as (_, url, _):
            reply = httpx.post(f"{url}/v1/completions", json=body, trust_env=False)
        return reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]

    assert served(HF_TOKEN=TOKEN) == moved
    assert "model.safetensors" not in hub.downloads
    assert (
        0 < sum(size for _, size in hub.ranges) < (LLAMA / "model.safetensors").stat().st_size / 2
    )
    hub.paths.clear()
    assert served(HF_HUB_OFFLINE="1") == moved
    assert hub.paths == []


def test_an_original_in_the_download_cache_is_not_fetched(hub, tmp_path, moved):
    environment = hub.environment(tmp_path)
    with serve_process("open/llama", **environment):
        words = ["rebase", AWQ, R8, "--lora-base-model", "open/llama", "-o", tmp_path / "out"]
    assert run_graft(*words, **environment).returncode == 0
    assert hub.ranges == []
    assert logprobs(tmp_path / "out") == pytest.approx(moved, abs=1e-4)


@pytest.mark.parametrize("name", ["gated/llama", "open/gone"])
def test_an_original_that_the_hub_refuses_is_done_without_unless_asked_for(hub, tmp_path, name):
    flags = ["--lora-modules", f"a={trained_on(tmp_path / 'a', name)}"]
    with serve_process(AWQ, *flags, **hub.environment(tmp_path)) as (_, _, log):
        assert "Not rebased" in log
        assert "--lora-base-model" in log
    flags += ["--lora-base-model", name]
    assert run_graft("serve", AWQ, *LOOPBACK, *flags, **hub.environment(tmp_path)).returncode == 1


@pytest.mark.parametrize("name", ["open/pickled", "no ranges", "no network"])
def test_a_failed_fetch_fails_the_load_and_names_both_flags(hub, tmp_path, name):
    environment = hub.environment(tmp_path)
    hub.answers_ranges = name != "no ranges"
    adapter = trained_on(tmp_path / "a", name if "/" in name else "open/llama")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if name == "no network":
            environment["HF_ENDPOINT"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        result = run_graft("serve", AWQ, *LOOPBACK, "--lora-modules", f"a={adapter}", **environment)
    assert result.returncode == 1
    assert "--lora-base-model" in result.stderr
    assert "--lora-rebase off" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("served", "original"),
    [("llama-awq", "llama"), ("llama-awq", "llama-gptq"), ("qwen2", "qwen2")],
    ids=["plain", "quantized", "sharded"],
)
def test_an_excerpt_gives_the_fit_of_the_whole(tmp_path, served, original):
    engine = _core.Engine(EngineArgs(served).engine_options(MODELS / served))
    write_excerpt(Snapshot(original, MODELS / original, None), engine.original_parts(), tmp_path)
    whole, excerpt = map(engine.fit_channel_scales, (MODELS / original, tmp_path))
    assert excerpt.verdict == whole.verdict != _core.ScalesVerdict.OTHER_MODEL
    assert excerpt.summary == whole.summary


def test_the_export_is_a_peft_folder_that_is_not_moved_again(tmp_path, moved):
    kept = {"tokenizer_config.json": (LLAMA / "tokenizer_config.json").read_bytes()}
    kept["additional_chat_templates/short.jinja"] = b"{{ messages[0].content }}"
    source = variant(tmp_path / "in", files=kept, base_model_name_or_path=str(LLAMA))
    output = tmp_path / "new/out"
    result = run_graft("rebase", AWQ, source, "-o", output)
    assert result.returncode == 0, result.stderr
    assert {name: (output / name).read_bytes() for name in kept} == kept
    assert read_json(output / "adapter_config.json")["base_model_name_or_path"] == str(AWQ)
    assert (source / WEIGHTS).read_bytes() == (R8 / WEIGHTS).read_bytes()
    as_stored = logprobs(output, lora_rebase="off")
    assert as_stored == pytest.approx(moved, abs=1e-4)
    elsewhere = edited_copy(AWQ, tmp_path / "copy", {})
    assert logprobs(output) == logprobs(output, elsewhere, lora_base_model=LLAMA) == as_stored


def test_an_adapter_that_needs_no_moving_is_exported_as_it_is(tmp_path):
    assert "Not rebased" in export.export_rebased_adapter(EngineArgs(LLAMA), str(R8), tmp_path)
    assert files_of(tmp_path) == files_of(R8)


def test_a_failed_export_overwrites_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    source, args = variant(tmp_path / "in"), EngineArgs(AWQ, lora_base_model=LLAMA)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "link").symlink_to(source)
    before = files_of(source)
    for taken in (source, tmp_path / "link", source / WEIGHTS, tmp_path):
        with pytest.raises(OptionError, match="overwrites nothing"):
            export.export_rebased_adapter(args, str(source), taken)
    with pytest.raises(AdapterError, match="--lora-base-model"):
        export.export_rebased_adapter(EngineArgs(AWQ), str(source), tmp_path / "out")

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", disk_full)
    with pytest.raises(OptionError, match="No space left"):
        export.export_rebased_adapter(args, str(source), tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "link"]
    assert files_of(source) == before
