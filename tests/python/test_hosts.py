"""Forks, limits and full disks, each in a process of its own."""

import resource
import subprocess
import sys

import pytest
from support import ADAPTERS, GRAFT, LLAMA, PATIENCE_SECONDS

FORKS = """
import os, sys
from graft import LLM, EngineStoppedError, LoRARequest

llm = LLM(sys.argv[1])
llm.generate("a", use_tqdm=False)
if (child := os.fork()) == 0:
    try:
        llm.generate("a", lora_request=LoRARequest("a", 1, sys.argv[2]))
    except EngineStoppedError as error:
        print(error)
    sys.exit(0)  # with the engine's destructor
assert os.waitpid(child, 0)[1] == 0
assert llm.generate("a", use_tqdm=False)[0].finished
"""
LONG = """
import sys
from graft import LLM

llm = LLM(sys.argv[1], num_threads=1, hf_overrides={"max_position_embeddings": 2**20})
assert llm.generate("a", use_tqdm=False)[0].finished
"""


def run(*command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run(command, timeout=PATIENCE_SECONDS, **options)


def test_a_forked_child_is_told_and_exits_and_the_parent_goes_on():
    done = run(sys.executable, "-c", FORKS, LLAMA, ADAPTERS / "llama-r8")
    assert done.returncode == 0, done.stderr
    assert "before a fork" in done.stdout


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_the_cache_is_sized_to_a_ulimit(kind):
    done = run(
        *(sys.executable, "-c", LONG, LLAMA),
        preexec_fn=lambda: resource.setrlimit(kind, (2**32, 2**32)),
    )
    assert done.returncode == 0, done.stderr


def test_a_full_disk_is_one_message():
    with open("/dev/full", "w") as full:
        done = run(*GRAFT, "check", "--static", LLAMA, stdout=full)
    assert (done.returncode, done.stderr) == (
        1,
        "graft: error: [Errno 28] No space left on device\n",
    )
