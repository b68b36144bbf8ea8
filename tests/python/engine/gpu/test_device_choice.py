"""Which device an engine takes, and what it says of that."""

import pytest
from simulator import has_line, needs_simulator, start
from support import MODELS

pytestmark = needs_simulator

MIB = 2**20


def assert_passed_over(info, *words):
    assert info["device"] == "cpu"
    assert has_line(info["warnings"], "Running on the CPU", *words), info["warnings"]


def test_auto_takes_a_gpu_and_logs_its_kernels_and_memory():
    info = start()
    assert (info["device"], info["instruction_set"]) == ("cuda", "cuda_sm90_wgmma")
    assert info["max_num_batched_tokens"] == 2048
    assert has_line(info["notes"], "H100", "cuda_sm90_wgmma", "with CUDA graphs")
    assert has_line(info["notes"], "1.80 GiB of 2.00 GiB", f"{info['num_blocks']} blocks")
    assert has_line(info["warnings"], "simulat")


def test_the_flags_take_effect_on_the_gpu_that_is_named():
    info = start(
        device="cuda:1",
        enforce_eager=True,
        gpu_memory_utilization=0.5,
        max_num_batched_tokens=256,
        lora_memory_bytes="100M",
        dtype="float32",
        GRAFT_SIM_DEVICES=2,
    )
    assert has_line(info["notes"], "GPU 1 of 2", "cuda_sm90_plain", "without CUDA graphs")
    assert has_line(info["notes"], "1.00 GiB of 2.00 GiB")
    assert (info["max_num_batched_tokens"], info["lora_memory_bytes"]) == (256, 100 * MIB)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"device": "cpu"}, "--device is cpu"),
        ({"device": "cuda", "GRAFT_DEVICE": "cpu"}, "GRAFT_DEVICE is cpu"),
        ({"GRAFT_ISA": "portable"}, "an instruction set is named"),
    ],
    ids=str,
)
def test_asking_for_the_cpu_leaves_the_driver_alone(settings, reason):
    info = start(**settings)
    assert (info["device"], info["loaded_driver"], info["warnings"]) == ("cpu", False, [])
    assert has_line(info["notes"], reason)
    assert (info["max_num_batched_tokens"], info["lora_memory_bytes"]) == (256, None)


def test_the_variable_overrides_the_flag_and_the_cache_may_have_a_size():
    info = start(device="cpu", kv_cache_memory_bytes="8M", GRAFT_DEVICE="cuda", GRAFT_SIM_CARD="l4")
    assert (info["instruction_set"], info["kv_cache_bytes"]) == ("cuda_sm89_mma", 8 * MIB)


def test_hiding_the_gpu_is_no_reason_to_warn_unless_it_was_asked_for():
    info = start(CUDA_VISIBLE_DEVICES="")
    assert (info["device"], info["warnings"]) == ("cpu", [])
    assert has_line(info["notes"], "CUDA_VISIBLE_DEVICES")
    assert_passed_over(start(device="cuda", CUDA_VISIBLE_DEVICES=""), "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"GRAFT_SIM_DRIVER_VERSION": 11080}, ["CUDA 11.8", "Update the driver"]),
        ({"GRAFT_SIM_CARD": "t4"}, ["T4", "7.5", "8.0"]),
    ],
    ids=["driver", "card"],
)
def test_what_is_too_old_is_passed_over_or_refused_if_forced(variables, words):
    assert_passed_over(start(**variables), *words)
    assert has_line([start(GRAFT_DEVICE="cuda", **variables)["error"]], "GRAFT_DEVICE", *words)


def test_a_gpu_that_is_not_there_is_not_replaced_by_another():
    assert_passed_over(start(device="cuda:1"), "the last GPU is cuda:0")


def test_a_gpu_with_less_free_than_was_asked_for_is_passed_over():
    assert_passed_over(start(gpu_memory_utilization=1), "2.00 GiB", "is free", "Lower it to 0.9")


def test_weights_that_outgrow_the_budget_get_the_figures_and_a_gpus_remedies():
    error = start(gpu_memory_utilization=2**-16, GRAFT_DEVICE="cuda")["error"]
    assert has_line([error], "the weights", "32.00 KiB", "2.00 GiB", "--tensor-parallel-size")


def test_a_model_whose_cache_does_not_fit_runs_on_the_cpu():
    info = start(gpu_memory_utilization=0.01)
    assert_passed_over(info, "KV cache", "20.48 MiB", "--gpu-memory-utilization")
    assert info["max_model_len"] == start(device="cpu")["max_model_len"]


def test_a_self_test_that_hangs_ends_at_its_time_limit():
    info = start(GRAFT_SIM_HANG_LAUNCH=3, GRAFT_SELF_TEST_SECONDS=1)
    assert_passed_over(info, "GRAFT_SELF_TEST_SECONDS")


@pytest.mark.parametrize(("wrong", "path"), [("wgmma", "mma"), ("all", "plain")])
def test_wrong_tensor_cores_are_not_used(wrong, path):
    info = start(GRAFT_SIM_WRONG_SUMS=wrong)
    assert info["instruction_set"] == f"cuda_sm90_{path}"
    assert has_line(info["warnings"], "wgmma")


def test_ranks_take_a_gpu_each_or_all_go_to_the_cpu():
    model, two = MODELS / "gemma4-moe", {"tensor_parallel_size": 2, "GRAFT_SIM_DEVICES": 2}
    info = start(model, **two)
    if "MPI" in info.get("error", ""):
        pytest.skip("this build has no ranks")
    assert info["device"] == "cuda"
    assert not has_line(info["warnings"], "ranks share")
    assert_passed_over(start(model, GRAFT_SIM_CARD="t4", **two), "T4")
