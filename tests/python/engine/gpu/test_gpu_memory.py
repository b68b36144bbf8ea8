"""What the dry run at the start sets aside must be enough for the steps that follow."""

from simulator import needs_simulator, run_script
from support import ADAPTERS, MODELS

pytestmark = needs_simulator

_STARTS = """
import json, sys
from graft import _core

def kernels_of(folder):
    options = _core.EngineOptions()
    options.model = folder
    return _core.Engine(options).info.instruction_set

print(json.dumps([kernels_of(folder) for folder in sys.argv[1:]]))
"""

_STEPS = """
import ctypes, json, sys
from graft import LLM
from graft import LoRARequest
from graft import SamplingParams

llm = LLM(sys.argv[1], max_num_batched_tokens=64)
adapter = LoRARequest("a", 1, sys.argv[2])
llm.llm_engine.add_lora(adapter)
driver = ctypes.CDLL("libcuda.so.1")
driver.graft_sim_report.restype = ctypes.c_char_p
driver.graft_sim_reset_counters(0)
prompts = [{"prompt_token_ids": [5 + i] * length} for i, length in enumerate([70, 3, 9])]
params = SamplingParams(max_tokens=3, prompt_logprobs=2, logprobs=2, top_p=0.9, seed=1)
llm.generate(prompts, params, lora_request=[adapter, None, adapter], use_tqdm=False)
print(driver.graft_sim_report().decode())
"""

_RELOADS = """
import gc, json, sys
from graft import LLM
from graft import LoRARequest
from graft import SamplingParams

def answer():
    llm = LLM(sys.argv[1], kv_cache_memory_bytes="100M")
    adapter = LoRARequest("a", 1, sys.argv[2])
    params = SamplingParams(max_tokens=2, temperature=0)
    return llm.generate("a b", params, lora_request=adapter)[0].outputs[0].token_ids

gc.disable()
print(json.dumps([answer(), answer()]))
"""

_SLEEPS = """
import ctypes, json, sys
from graft import LLM, LoRAMix, LoRARequest, OptionError, SamplingParams

llm = LLM(sys.argv[1], kv_cache_memory_bytes="100M")
mix = LoRAMix({LoRARequest("a", 1, sys.argv[2]): 0.7, LoRARequest("b", 2, sys.argv[3]): -0.3})

def answer():
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=1)
    return llm.generate("a b", params, lora_request=mix)[0].outputs

def free_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value

driver, context, taken = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert driver.cuCtxPushCurrent_v2(context) == 0
before, free_awake = answer(), free_bytes()
llm.sleep()
freed = free_bytes() - free_awake
assert driver.cuMemAlloc_v2(ctypes.byref(taken), ctypes.c_size_t(free_bytes() - 2**25)) == 0
try:
    llm.wake_up()
except OptionError as error:
    refusal = str(error)
assert driver.cuMemFree_v2(taken) == 0
llm.wake_up()
print(json.dumps([freed, refusal, answer() == before]))
"""


def test_every_family_and_format_passes_its_dry_run():
    folders = sorted(MODELS.iterdir())
    kernels = run_script(_STARTS, *folders, GRAFT_DEVICE="cuda")
    assert kernels == ["cuda_sm90_wgmma"] * len(folders)


def test_steps_allocate_nothing():
    model, adapter = MODELS / "qwen3.5-moe", ADAPTERS / "qwen3.5-moe-all"
    counters = run_script(_STEPS, model, adapter, GRAFT_DEVICE="cuda")
    assert counters["launches"] > 0
    assert counters["allocations"] == 0


def test_a_dropped_llm_leaves_its_memory_to_the_next():
    # Each takes over half of the card.
    variables = {"GRAFT_DEVICE": "cuda", "GRAFT_SIM_MEMORY_MB": 300}
    first, second = run_script(_RELOADS, MODELS / "llama", ADAPTERS / "llama-r8", **variables)
    assert first == second


def test_a_sleeping_llm_lends_its_caches_memory_and_wakes_once_that_is_free():
    variables = {"GRAFT_DEVICE": "cuda", "GRAFT_SIM_MEMORY_MB": 300}
    folders = MODELS / "llama", ADAPTERS / "llama-r8", ADAPTERS / "llama-qv"
    freed_bytes, refusal, is_same = run_script(_SLEEPS, *folders, **variables)
    assert freed_bytes > 90e6
    assert "no longer fits" in refusal
    assert is_same
