"""How a request's tokens are chosen and when it ends."""

import copy
import enum
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from graft.errors import InvalidRequestError, brief
from graft.structured.params import GuidedDecodingParams as GuidedDecodingParams
from graft.structured.params import StructuredOutputsParams as StructuredOutputsParams

INT32_MAX = 2**31 - 1
MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 256
MAX_LOGPROB_TOKEN_IDS = 128
MAX_PATTERN_SIZE = 1024
# Below this the engine takes the likeliest token.
_GREEDY_TEMPERATURE = 1e-5

_INTEGER_RANGES = {
    "n": (1, MAX_CHOICES),
    "top_k": (-1, INT32_MAX),
    "min_tokens": (0, INT32_MAX),
}
_OPTIONAL_INTEGER_RANGES = {
    "max_tokens": (1, INT32_MAX),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (-1, INT32_MAX),
    "prompt_logprobs": (-1, INT32_MAX),
    "truncate_prompt_tokens": (-1, INT32_MAX),
    "thinking_token_budget": (-1, INT32_MAX),
}
# 1e-30 and 1e30 keep a value positive and finite in the engine's float32.
_REAL_RANGES = {
    "temperature": (0.0, 2.0),
    "top_p": (1e-30, 1.0),
    "min_p": (0.0, 1.0),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
    "repetition_penalty": (1e-30, 1e30),
}


class RequestOutputKind(enum.Enum):
    """What each output of an asynchronous request holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """Ends a request once its last tokens are `min_count` copies of one pattern."""

    max_pattern_size: int = 0  # 0 is off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        name = "repetition_detection"
        size = checked_integer(
            f"{name}.max_pattern_size", self.max_pattern_size, 0, MAX_PATTERN_SIZE
        )
        checked_integer(f"{name}.min_pattern_size", self.min_pattern_size, 0, size)
        checked_integer(f"{name}.min_count", self.min_count, 2 if size else 0, INT32_MAX)


@dataclass(kw_only=True)
class SamplingParams:
    """The fields mean what they mean in vLLM. A bad value raises ValueError at construction."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # None is the rest of the context
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logprobs: int | None = None  # -1 is the whole vocabulary
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    # No effect: the tokenizer's decoder alone decides where spaces go.
    spaces_between_special_tokens: bool = True
    bad_words: list[str] | None = None
    logprob_token_ids: list[int] | None = None  # reported in place of the best candidates
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # the older name
    thinking_token_budget: int | None = None  # -1 is no limit
    repetition_detection: RepetitionDetectionParams | None = None
    truncate_prompt_tokens: int | None = None  # -1 keeps as many tokens as fit in the context
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    # These tune vLLM's bookkeeping and have no effect.
    skip_clone: bool = False
    flat_logprobs: bool = False
    skip_reading_prefix_cache: bool | None = None
    stream_interval: int | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_token_ids()
        self._check_classes()
        self.stop = _checked_strings("stop", self.stop, MAX_STOP_STRINGS, MAX_STOP_LENGTH)
        self.bad_words = _checked_strings(
            "bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH
        )
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize=True.", "stop")
        if self.n > 1 and self.temperature < _GREEDY_TEMPERATURE:
            raise InvalidRequestError(f"n must be 1 at temperature 0, not {self.n}.", "n")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).",
                "min_tokens",
            )

    @classmethod
    def from_optional(cls, **fields: Any) -> "SamplingParams":  # noqa: ANN401
        """None selects a field's default, except that max_tokens=None means no limit."""
        return cls(**{k: v for k, v in fields.items() if v is not None or k == "max_tokens"})

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or bool(self.logprob_token_ids)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _check_classes(self) -> None:
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise InvalidRequestError(
                    "guided_decoding is the older name of structured_outputs. Set only one.",
                    "guided_decoding",
                )
            self.structured_outputs, self.guided_decoding = self.guided_decoding, None
        for name, kind in {
            "structured_outputs": StructuredOutputsParams,
            "repetition_detection": RepetitionDetectionParams,
            "output_kind": RequestOutputKind,
        }.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise _invalid(name, f"a {kind.__name__}", value)

    def _check_numbers(self) -> None:
        for name, limits in (_INTEGER_RANGES | _OPTIONAL_INTEGER_RANGES).items():
            value = getattr(self, name)
            if value is not None or name in _INTEGER_RANGES:
                setattr(self, name, checked_integer(name, value, *limits))
        for name, (low, high) in _REAL_RANGES.items():
            setattr(self, name, checked_real(name, getattr(self, name), low, high))
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.truncate_prompt_tokens == 0:
            raise _invalid("truncate_prompt_tokens", "-1 or at least 1", 0)

    def _check_token_ids(self) -> None:
        stop_token_ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = checked_token_ids("stop_token_ids", stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checked_token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InvalidRequestError(
                    "allowed_token_ids is empty, which allows no token.", "allowed_token_ids"
                )
        if self.logit_bias is not None:
            self.logit_bias = _checked_logit_bias(self.logit_bias)
        if self.logprob_token_ids is not None:
            ids = checked_token_ids("logprob_token_ids", self.logprob_token_ids)
            if len(ids) > MAX_LOGPROB_TOKEN_IDS:
                raise _invalid("logprob_token_ids", f"at most {MAX_LOGPROB_TOKEN_IDS} ids", ids)
            self.logprob_token_ids = ids


def _invalid(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {brief(value)}.", name)


def checked_integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise _invalid(name, f"an integer from {low} to {high}", value)
    return int(value)


def checked_real(name: str, value: object, low: float, high: float) -> float:
    number: Any = value if isinstance(value, numbers.Real) else math.nan
    if not low <= number <= high:
        raise _invalid(name, f"a number from {low:g} to {high:g}", value)
    return float(number)


def checked_token_ids(name: str, values: object, vocab_size: int = INT32_MAX) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise _invalid(name, "a list of token ids", values)
    ids = list(values)
    for token_id in ids:
        is_integer = type(token_id) is int or isinstance(token_id, numbers.Integral)
        if not is_integer or not 0 <= token_id < vocab_size:
            raise InvalidRequestError(
                f"{name} holds {brief(token_id)}, which is out of the vocabulary: token ids are "
                f"integers from 0 to {vocab_size - 1}.",
                name,
            )
    return list(map(int, ids))


def _checked_logit_bias(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise _invalid("logit_bias", "a map from token ids to numbers", biases)
    keys = [int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 20 else k for k in biases]
    ids = checked_token_ids("logit_bias", keys)
    return dict(zip(ids, map(_clamped_bias, biases.values()), strict=True))


def _clamped_bias(bias: object) -> float:
    if not isinstance(bias, numbers.Real) or bias != bias:  # only NaN differs from itself
        raise _invalid("logit_bias", "a map from token ids to numbers", bias)
    number: Any = bias
    return float(min(100, max(-100, number)))


def _checked_strings(name: str, given: object, max_count: int, max_length: int) -> list[str]:
    strings = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple) or len(strings) > max_count:
        raise _invalid(name, f"a string or a list of up to {max_count} strings", given)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= max_length:
            raise _invalid(name, f"made of strings of 1 to {max_length} characters", string)
    return list(strings)
