"""How a request's tokens are chosen and when it ends."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from graft.errors import InvalidRequestError, brief

INT32_MAX = 2**31 - 1
MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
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

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_token_ids()
        self.stop = _checked_stop_strings(self.stop)
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize=True.", "stop")
        if self.n > 1 and self.temperature < _GREEDY_TEMPERATURE:
            raise InvalidRequestError(f"n must be 1 at temperature 0, not {self.n}.", "n")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).",
                "min_tokens",
            )

    def _check_numbers(self) -> None:
        for name, limits in (_INTEGER_RANGES | _OPTIONAL_INTEGER_RANGES).items():
            value = getattr(self, name)
            if value is not None or name in _INTEGER_RANGES:
                setattr(self, name, checked_integer(name, value, *limits))
        for name, (low, high) in _REAL_RANGES.items():
            setattr(self, name, _checked_real(name, getattr(self, name), low, high))
        if self.seed == -1:
            self.seed = None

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


def _invalid(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {brief(value)}.", name)


def checked_integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise _invalid(name, f"an integer from {low} to {high}", value)
    return int(value)


def _checked_real(name: str, value: object, low: float, high: float) -> float:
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


def _checked_stop_strings(stop: object) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOP_STRINGS:
        raise _invalid("stop", f"a string or a list of up to {MAX_STOP_STRINGS} strings", stop)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise _invalid("stop", f"made of strings of 1 to {MAX_STOP_LENGTH} characters", string)
    return list(strings)
