"""The options of LLM.embed, encode, classify and score."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, get_args

from graft.errors import InvalidRequestError, brief
from graft.types.sampling_params import INT32_MAX, checked_integer

PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
POOLING_TASKS: tuple[PoolingTask, ...] = get_args(PoolingTask)


@dataclass
class PoolingParams:
    # Whether embeddings are normalized, and logits become probabilities. Default: the model's way.
    use_activation: bool | None = None
    dimensions: int | None = None  # keeps this many leading values of an embedding
    task: PoolingTask | None = None
    truncate_prompt_tokens: int | None = None  # -1 is the longest input that the model takes
    # Which of sentence-transformers' prompts goes before each text, or before each query of a pair.
    prompt_name: str | None = None
    # For score(): max_tokens_per_query, max_tokens_per_doc and chat_template_kwargs.
    extra_kwargs: dict[str, Any] | None = None
    normalize: bool | None = None  # use_activation's earlier name

    def __post_init__(self) -> None:
        if self.use_activation is None:
            self.use_activation = self.normalize
        if self.use_activation is not None:
            self.use_activation = bool(self.use_activation)
        if self.dimensions is not None:
            self.dimensions = checked_integer("dimensions", self.dimensions, 1, INT32_MAX)
        if self.task not in (None, *POOLING_TASKS):
            raise InvalidRequestError(
                f"task must be one of {', '.join(POOLING_TASKS)}, not {brief(self.task)}.", "task"
            )

    def clone(self) -> "PoolingParams":
        """A copy, whose fields are checked again."""
        return dataclasses.replace(self)


class PoolerConfig(dict[str, Any]):
    """The engine argument `pooler_config`, as vLLM's programs write it. A plain dict does too."""
