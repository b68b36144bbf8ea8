"""What programs read from vLLM's `model_config`."""

import os
from dataclasses import dataclass

from graft.runtime.model import Model


@dataclass(frozen=True)
class ModelConfig:
    model: str
    tokenizer: str
    max_model_len: int
    max_logprobs: int
    vocab_size: int
    # These two are graft's own.
    device: str = "cpu"  # or "cuda"
    kernels: str = ""  # such as "avx2" or "cuda_sm90_wgmma"
    runner_type: str = "generate"  # or "pooling"
    embedding_size: int = 0

    @classmethod
    def of(cls, model: Model) -> "ModelConfig":
        name = os.fspath(model.args.model)
        tokenizer = os.fspath(model.args.tokenizer or name)
        limits, info = (
            (model.max_model_len, model.max_logprobs, model.vocab_size),
            model.engine.info,
        )
        runner = "generate" if model.base_generates else "pooling"
        pooling = runner, model.pooling.embedding_size
        return cls(name, tokenizer, *limits, info.device, info.instruction_set, *pooling)

    def get_vocab_size(self) -> int:
        return self.vocab_size
