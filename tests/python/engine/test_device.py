"""The arguments for a GPU on a machine that has none. gpu/ has the tests that need one."""

import json
import logging
from pathlib import Path

import pytest
from support import LLAMA, run_graft

from graft import LLM, OptionError
from graft.args.engine import EngineArgs

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "GRAFT_DEVICE": ""}


def test_the_arguments_reach_the_engine_and_are_not_listed_as_ignored():
    args = EngineArgs("m", device="cuda", gpu_memory_utilization="0.5", enforce_eager=1)
    options = args.engine_options(Path("folder"))
    assert (options.device, options.gpu_memory_utilization) == ("cuda", 0.5)
    assert options.enforce_eager
    assert args.without_effect() == []


def test_only_what_was_left_at_its_default_is_left_to_the_gpu():
    def sizes(**arguments):
        options = EngineArgs("m", **arguments).engine_options(Path("folder"))
        return options.device_sets_batched_tokens, options.lora_memory_bytes

    assert sizes() == (True, None)
    assert sizes(max_num_batched_tokens=256, lora_memory_bytes="1G") == (False, 2**30)
    assert sizes(enable_lora=False) == (True, 0)


def test_values_that_mean_nothing_still_start_on_the_cpu(monkeypatch, caplog):
    monkeypatch.setenv("GRAFT_DEVICE", "")
    with caplog.at_level(logging.WARNING, "graft"):
        llm = LLM(LLAMA, device="tpu", gpu_memory_utilization="most", enforce_eager="yes")
    assert llm.model_config.device == "cpu"
    assert "no backend for --device 'tpu'" in caplog.text


def test_a_bad_variable_is_refused(monkeypatch):
    monkeypatch.setenv("GRAFT_DEVICE", "gpu")
    with pytest.raises(OptionError, match="GRAFT_DEVICE is 'gpu'"):
        LLM(LLAMA)


def test_the_flag_falls_back_to_the_cpu_and_the_variable_does_not():
    report = json.loads(run_graft("check", LLAMA, "--device=cuda", "--json", **NO_GPU).stdout)
    (finding,) = (each for each in report["findings"] if each["code"] == "device")
    assert finding["message"].startswith("Running on the CPU")
    refused = run_graft(
        "serve", LLAMA, "--host=127.0.0.1", "--port=0", **NO_GPU | {"GRAFT_DEVICE": "cuda"}
    )
    assert refused.returncode != 0
    assert "GRAFT_DEVICE is cuda, but the GPU cannot be used" in refused.stderr
