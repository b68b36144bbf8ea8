import importlib.util

import pytest
from support import run_graft, write_files

PROGRAM = """
import importlib.metadata, importlib.util, pickle, sys
import graft, neighbour, vllm
from vllm import *
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.entrypoints.llm import LLM
from vllm.inputs import TextPrompt, TokensPrompt
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers.hf import resolve_chat_template
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.transformers_utils.tokenizer import get_tokenizer
from vllm.utils import random_uuid
from vllm.v1.engine.async_llm import AsyncLLM

assert (LLM, AsyncLLM, SamplingParams) == (graft.LLM, AsyncLLMEngine, graft.SamplingParams)
assert vllm.lora.request.LoRARequest is graft.LoRARequest
assert importlib.util.find_spec("vllm") and not hasattr(vllm, "PoolingTask")
assert vllm.__version__ == importlib.metadata.version("vllm") != graft.__version__
assert pickle.loads(pickle.dumps(SamplingParams(n=2))).n == 2
for line in ("from vllm import ModelRegistry", "import vllm.lora.layers", "import vllm.llm.x"):
    try:
        exec(line)
    except ImportError as error:
        print(str(error).partition(",")[0])
print(__name__, sys.argv[1:])
sys.exit(7)
"""
WORDS = ["--max_loras", "1", "-m", "-h", "--config", "x", "--", "a b"]


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_a_program_gets_its_imports_arguments_and_exit_status(how, tmp_path, monkeypatch):
    # An installed vLLM must not win.
    write_files(tmp_path, {"program.py": PROGRAM, "neighbour.py": "", "vllm/__init__.py": "1 / 0"})
    monkeypatch.chdir(tmp_path)
    result = run_graft("as-vllm", *how, *WORDS)
    missing = ["vllm.ModelRegistry", "vllm.lora.layers", "vllm.llm.x"]
    assert result.stdout.splitlines() == [
        *(f"graft has no counterpart of {name}" for name in missing),
        f"__main__ {WORDS}",
    ], result.stderr
    assert result.returncode == 7


def test_importing_graft_leaves_the_name_vllm_alone():
    importlib.import_module("graft.commands.as_vllm.imports")
    assert importlib.util.find_spec("vllm") is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["absent.py"], "no script 'absent.py'"),
        (["-m", "absent.cli"], "no module 'absent.cli'"),
        (["-m", "vllm.benchmarks.serve"], "no module 'vllm.benchmarks.serve'"),
    ],
)
def test_what_cannot_be_run_is_named(words, message):
    result = run_graft("as-vllm", *words)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
