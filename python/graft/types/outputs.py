"""What a request returns, in vLLM's classes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from graft.parsers import Reply
from graft.types.lora_request import AnyLoRA

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Values = NDArray[np.floating[Any]]

_Output = TypeVar("_Output")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest token
    decoded_token: str | None = None


# The sampled or prompt token at a position, followed by the top candidates, best first.
PositionLogprobs = dict[int, Logprob]


@dataclass(slots=True)
class WeightVersionSpan:
    """The output tokens from `start` up to `end` came from the weights of `version`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None = None  # stop, length, repetition, abort or error
    # The stop string or token id that matched; None for the tokenizer's own end of sequence.
    stop_reason: int | str | None = None
    reply: Reply | None = None  # the text's reasoning, content and tool calls, with parse_reply
    # Set once the sample has finished. Equal samples from different adapters compare equal.
    weight_versions: list[WeightVersionSpan] | None = field(default=None, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestStateStats:
    """A request's times in seconds. Each `_ts` is from time.monotonic(), and 0 until it happens."""

    num_generation_tokens: int = 0
    arrival_time: float = 0.0  # from time.time()
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # since its arrival


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # One for each prompt token; the first is None.
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    lora_request: AnyLoRA | None = None
    num_cached_tokens: int = 0
    metrics: RequestStateStats | None = None
    adapter_version: str | None = None


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    label: str | None  # of the highest score, if the labels have names

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingOutput:
    data: "Values"  # a vector, or [tokens, size] for a task by token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.tolist() == other.data.tolist()


@dataclass(slots=True)
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    adapter_version: str | None = None
    error: str | None = None  # why it failed or "abort", in which case it has no values


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    __slots__ = ()


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    __slots__ = ()


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    __slots__ = ()
