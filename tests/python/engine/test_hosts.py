"""Forks, exits, limits and full disks, each in a process of its own."""

import os
import resource
import signal
import subprocess
import sys

import pytest
from support import ADAPTERS, GRAFT, LLAMA, PATIENCE_SECONDS

FORKS = """
import os, sys
from graft import LLM
from graft import EngineStoppedError
from graft import LoRARequest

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


EXITS = """
import asyncio, sys, threading, time
from graft import LLM
from graft import AsyncEngineArgs
from graft import AsyncLLMEngine
from graft import LoRARequest
from graft import SamplingParams

model, adapter = sys.argv[1:3]
endless = SamplingParams(n=500, max_tokens=1000, ignore_eos=True)


def generate():
    LLM(model).generate("a", endless, lora_request=LoRARequest("a", 1, adapter), use_tqdm=False)


def load():
    while True:
        LLM(model)


def stream():
    async def read():
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model))
        async for _ in engine.generate("a", endless, "id"):
            pass

    asyncio.run(read())


class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # so that the thread asks for the GIL while the interpreter is exiting


LLM(model)
sys.slow = Slow()
threading.Thread(target=globals()[sys.argv[3]], daemon=True).start()
time.sleep(0.5)
sys.exit(7)
"""


@pytest.mark.parametrize("work", ["generate", "load", "stream"])
def test_a_program_may_exit_while_a_daemon_thread_is_in_the_engine(work):
    done = run(sys.executable, "-c", EXITS, LLAMA, ADAPTERS / "llama-r8", work)
    assert done.returncode == 7, done.stderr


@pytest.mark.parametrize("command", ["serve", "check", "bench", "run-batch"])
def test_ctrl_c_while_a_command_starts_prints_no_traceback(command, tmp_path):
    os.mkfifo(pipe := tmp_path / "config.yaml")
    words = [*GRAFT, command, "--config", pipe]
    with (
        subprocess.Popen(
            words,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        pipe.open("w"),  # which returns once the command waits for the file's text
    ):
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (130, "")
