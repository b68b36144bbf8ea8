"""Ranks and replicas on simulated GPUs. Every answer must have the bits of one GPU's."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from simulator import has_line, needs_simulator, run_script, simulated
from support import ADAPTERS, FIXTURES, MODELS

from graft import _core

pytestmark = [
    needs_simulator,
    pytest.mark.skipif(
        not Path(_core.__file__).with_name("graft-rank").exists(), reason="this build has no ranks"
    ),
]

_ANSWER = """
import base64, json, sys
from graft import LLM
from graft import LoRARequest
from graft import SamplingParams

model, adapter, options, *images = sys.argv[1:]
llm = LLM(model, **json.loads(options), num_threads=1, max_model_len=512)
params = SamplingParams(seed=1, max_tokens=3, ignore_eos=True, logprobs=3, prompt_logprobs=1)
common = {"lora_request": [None, LoRARequest("a", 1, adapter)], "use_tqdm": False}
outputs = llm.generate([{"prompt_token_ids": list(range(5, 25))}] * 2, params, **common)
for image in images:
    url = "data:image/png;base64," + base64.b64encode(open(image, "rb").read()).decode()
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    outputs += llm.chat([chat] * 2, params, **common)
info = llm._model.engine.info
bits = [str((output.prompt_logprobs, output.outputs[0].logprobs)) for output in outputs]
print(json.dumps({"bits": bits, "notes": info.notes, "warnings": info.warnings}))
"""

MOE = ("qwen3.5-moe-gptq", "qwen3.5-moe-all")
LLAMA_AWQ = ("llama-awq", "llama-r8")


@functools.cache
def answer(model, adapter, *images, num_ranks=1, num_replicas=1, **variables):
    defaults = {"GRAFT_SIM_DEVICES": 3, "CUDA_VISIBLE_DEVICES": "0,1,2", "GRAFT_DEVICE": "cuda"}
    defaults |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}
    options = {"tensor_parallel_size": num_ranks, "data_parallel_size": num_replicas}
    words = [MODELS / model, ADAPTERS / adapter, json.dumps(options)]
    words += [FIXTURES / "images" / image for image in images]
    return run_script(_ANSWER, *words, **defaults | variables)


@pytest.fixture(scope="module")
def with_nccl(tmp_path_factory):
    """The variables under which ranks load the stand-in for NCCL."""
    if not shutil.which("mpicxx"):
        pytest.skip("the stand-in for NCCL needs mpicxx")
    folder = tmp_path_factory.mktemp("nccl")
    source = Path(__file__).with_name("stand_in_nccl.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", "-DOMPI_SKIP_MPICXX"]
    subprocess.run(["mpicxx", *flags, source, "-o", folder / "libnccl.so.2"], check=True)
    return {"LD_LIBRARY_PATH": f"{folder}{os.pathsep}{simulated()['LD_LIBRARY_PATH']}"}


@pytest.mark.parametrize(
    "case",
    [MOE, ("gemma3", "gemma3-all", "tiny.png"), ("deepseek-v3", "deepseek-v3-dora")],
    ids=lambda c: c[0],
)
def test_three_gpus_that_gather_through_mpi_have_the_bits_of_one(case):
    shared = answer(*case, num_ranks=3, GRAFT_NCCL=0)
    assert has_line(shared["notes"], "host memory and MPI", "GRAFT_NCCL=0")
    assert shared["bits"] == answer(*case)["bits"]
    assert len(set(shared["bits"])) == len(shared["bits"])


def test_three_gpus_that_gather_through_nccl_have_the_bits_of_one(with_nccl):
    shared = answer(*MOE, num_ranks=3, **with_nccl)
    assert has_line(shared["notes"], "through NCCL 2.99.7")
    assert shared["bits"] == answer(*MOE)["bits"]


@pytest.mark.parametrize(
    ("fault", "words"), [("join", "a planted fault"), ("values", "other values than MPI")]
)
def test_if_nccl_fails_on_one_rank_all_use_mpi(fault, words, with_nccl):
    shared = answer(*LLAMA_AWQ, num_ranks=2, STAND_IN_NCCL_FAULT=fault, **with_nccl)
    assert has_line(shared["notes"], "host memory and MPI", "Rank 1", words)
    assert shared["bits"] == answer(*LLAMA_AWQ)["bits"]


def test_ranks_that_share_a_gpu_are_warned_of_and_use_mpi(with_nccl):
    shared = answer(*LLAMA_AWQ, num_ranks=2, CUDA_VISIBLE_DEVICES="0", **with_nccl)
    assert has_line(shared["warnings"], "2 ranks share 1 of", "--tensor-parallel-size")
    assert has_line(shared["notes"], "host memory and MPI", "a GPU for each rank")
    assert shared["bits"] == answer(*LLAMA_AWQ)["bits"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each replica needs a core")
@pytest.mark.parametrize("gpus", ["0,1", "0"])
def test_each_replica_takes_the_next_gpu_and_has_the_bits_of_one(gpus):
    shared = answer(*LLAMA_AWQ, num_replicas=2, CUDA_VISIBLE_DEVICES=gpus)
    assert has_line(shared["notes"], "Replica 1: Running on GPU 1 of 2") == (gpus == "0,1")
    assert has_line(shared["warnings"], "2 replicas share 1 of") == (gpus == "0")
    assert shared["bits"] == answer(*LLAMA_AWQ)["bits"]


_START_WITH_PROGRAM = """
import json, sys
from graft import OptionError
from graft import _core

options = _core.EngineOptions()
options.model, options.rank_program = sys.argv[1:]
options.tensor_parallel_size, options.num_threads = 2, 1
try:
    info = _core.Engine(options).info
    print(json.dumps({"device": info.device, "lines": info.warnings}))
except OptionError as error:
    print(json.dumps({"device": None, "lines": [str(error)]}))
"""


@pytest.mark.parametrize(
    ("setting", "forced", "device"),
    [("GRAFT_SIM_CARD=a100", "cuda", None), ("CUDA_VISIBLE_DEVICES=", "", "cpu")],
)
def test_ranks_on_unlike_devices_all_take_the_cpu_or_refuse(setting, forced, device, tmp_path):
    program = tmp_path / "rank"
    real = Path(_core.__file__).with_name("graft-rank")
    program.write_text(
        f'#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export {setting}\nexec "{real}" "$@"\n'
    )
    program.chmod(0o755)
    started = run_script(
        _START_WITH_PROGRAM, MODELS / "llama", program, GRAFT_DEVICE=forced, GRAFT_SIM_DEVICES=2
    )
    assert started["device"] == device
    assert has_line(started["lines"], "Rank 1", "cuda_sm90", "the same kind of GPU")
