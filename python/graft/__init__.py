"""Serve quantized language models with many LoRA adapters, on a CPU or an NVIDIA GPU."""

from graft._core import __version__
from graft.engine.arg_utils import AsyncEngineArgs
from graft.engine.async_llm_engine import AsyncLLM, AsyncLLMEngine
from graft.engine_args import EngineArgs
from graft.errors import (
    AdapterError,
    CheckpointError,
    EngineStoppedError,
    GraftError,
    HubError,
    InvalidRequestError,
    OptionError,
)
from graft.inputs import PromptType, TextPrompt, TokensPrompt
from graft.llm import LLM
from graft.lora import LoRARequest
from graft.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    Logprob,
    RequestOutput,
)
from graft.pooling_params import PoolingParams
from graft.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CheckpointError",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EngineArgs",
    "EngineStoppedError",
    "GraftError",
    "HubError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "OptionError",
    "PoolingParams",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
