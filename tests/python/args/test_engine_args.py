import os
from pathlib import Path

import pytest
from support import LLAMA

from graft import EngineArgs, OptionError, _core
from graft.commands.main import parse_args
from graft.runtime.loading import load_model


def from_flags(flags):
    return EngineArgs.from_cli_args(parse_args(["serve", "my_model", *flags.split()]))


def test_every_engine_option_has_a_flag():
    args = from_flags(
        "--dtype float32 -q int8 --kv-cache-dtype float16 --no-int8-rounding --max_model_len=8K "
        "--max-num-seqs 3 --max-num-batched-tokens 2k --max_loras 4 --max-lora-rank 64 --seed 9 "
        "--no_enable_prefix_caching --kv-cache-memory-bytes 1.5G --num-threads 2"
    )
    wanted = {
        "dtype": "float32",
        "quantization": "int8",
        "kv_cache_dtype": "float16",
        "int8_rounding": False,
        "max_model_len": 8192,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 2000,
        "max_loras": 4,
        "max_lora_rank": 64,
        "seed": 9,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 3 * 2**29,
        "num_threads": 2,
    }
    options = args.engine_options(Path("folder"))
    assert args.model == "my_model"
    assert {name: getattr(options, name) for name in wanted} == wanted


def test_defaults_are_the_engines():
    args = from_flags("--max-model-len auto --swap-space 4")
    options, defaults = args.engine_options(Path("folder")), _core.EngineOptions()
    for name in ("dtype", "max_model_len", "max_num_seqs", "enable_prefix_caching", "device"):
        assert getattr(options, name) == getattr(defaults, name)
    assert args.without_effect() == ["swap_space"]


def test_python_takes_what_the_flags_take():
    args = EngineArgs("m", max_model_len="8k", max_logprobs=None, hf_token="secret")
    assert (args.max_model_len, args.max_logprobs) == (8000, 20)
    assert "secret" not in repr(args)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_model_len": 0},
        {"max_model_len": "1.5"},
        {"max_num_seqs": 2**31},
        {"num_threads": 1.0},
        {"seed": -1},
        {"tensor_parallel_size": 0},
        {"enable_prefix_caching": "no"},
        {"quantization": 8},
    ],
    ids=str,
)
def test_a_bad_value_is_named(fields):
    with pytest.raises(OptionError, match=next(iter(fields))):
        EngineArgs("m", **fields)


def test_load_format_may_ask_for_bitsandbytes():
    assert EngineArgs("m", load_format="bitsandbytes").quantization == "bitsandbytes"
    assert EngineArgs("m", load_format="safetensors").quantization is None
    for arguments in (
        {"load_format": "pt"},
        {"load_format": "bitsandbytes", "quantization": "fp8"},
    ):
        with pytest.raises(OptionError, match="load_format"):
            EngineArgs("m", **arguments)


def test_options_that_the_engine_reads_as_json_or_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4")
    args = from_flags(
        "--hf-overrides.a 1 --mm-processor-kwargs.b 2 --limit-mm-per-prompt.image 0 "
        "--scheduling-policy priority --logprobs-mode raw_logits --expert-lora-layout rank_major"
    )
    wanted = {
        "hf_overrides": '{"a": 1}',
        "mm_processor_kwargs": '{"b": 2}',
        "language_model_only": True,
        "scheduling_policy": "priority",
        "logprobs_mode": "raw_logits",
        "expert_lora_layout": "rank_major",
        "allow_long_max_model_len": True,
        "kv_cache_memory_bytes": 4 * 2**30,
    }
    options = args.engine_options(Path("folder"))
    assert {name: getattr(options, name) for name in wanted} == wanted


def test_the_engine_is_sized_by_the_cpus_that_it_is_bound_to(monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", f"{min(allowed)}|9990-9999")
    assert load_model(EngineArgs(LLAMA)).engine.info.num_threads == 1
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("name", ["VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "lots")
    with pytest.raises(OptionError, match=name):
        load_model(EngineArgs(LLAMA))


def test_an_engine_option_with_no_field_stops_every_start(monkeypatch):
    monkeypatch.setitem(_core.OPTION_HELP, "max_num_sequences", "Misspelt.")
    with pytest.raises(AttributeError, match="max_num_sequences"):
        EngineArgs(LLAMA).engine_options(LLAMA)
