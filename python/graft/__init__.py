"""Serve quantized language models with many LoRA adapters, on a CPU or an NVIDIA GPU."""

import importlib.util
import os
from typing import TYPE_CHECKING

from graft._core import __version__
from graft.args.engine import AsyncEngineArgs, EngineArgs
from graft.errors import (
    AdapterError,
    CheckpointError,
    EnginePausedError,
    EngineStoppedError,
    GraftError,
    HubError,
    InvalidRequestError,
    OptionError,
)
from graft.library.async_llm import AsyncLLM, AsyncLLMEngine
from graft.library.llm import LLM
from graft.library.llm_engine import LLMEngine
from graft.types.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from graft.types.inputs import PromptType, TextPrompt, TokensPrompt
from graft.types.lora_request import LoRAMix, LoRARequest
from graft.types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from graft.types.pooling_params import PoolingParams
from graft.types.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CheckpointError",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EnginePausedError",
    "EngineStoppedError",
    "GraftError",
    "HubError",
    "InvalidRequestError",
    "LLMEngine",
    "LoRAMix",
    "LoRARequest",
    "Logprob",
    "OptionError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# vLLM's import paths, such as graft.lora.request, are in compat/.
__path__.append(os.path.join(os.path.dirname(__file__), "compat"))

if not TYPE_CHECKING:  # or type checkers would accept any attribute

    def __getattr__(name: str) -> object:
        """Lets `graft.tokenizers` and the like follow a plain `import graft`."""
        if name.startswith("_") or importlib.util.find_spec(f"graft.{name}") is None:
            raise AttributeError(f"module 'graft' has no attribute {name!r}")
        return importlib.import_module(f"graft.{name}")
