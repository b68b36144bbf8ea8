"""Serve quantized language models with many LoRA adapters on a CPU."""

from graft._core import __version__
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
from graft.inputs import TextPrompt, TokensPrompt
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
from graft.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AdapterError",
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
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
