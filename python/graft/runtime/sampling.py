"""Converts SamplingParams for the engine."""

from typing import TYPE_CHECKING

from graft import _core
from graft.errors import InvalidRequestError, brief
from graft.parsers import ReasoningFormat
from graft.parsers.detection import AUTO
from graft.runtime.model import Model
from graft.text.stop_strings import StopStrings
from graft.types.sampling_params import INT32_MAX, SamplingParams

if TYPE_CHECKING:
    from graft.structured.rules import Rules

_FIELDS_PASSED_ON = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class Sampling:
    """SamplingParams prepared for one model, and shared by any number of prompts and choices."""

    def __init__(
        self, model: Model, params: SamplingParams, reasoning: ReasoningFormat | None = None
    ) -> None:
        """`reasoning` is the format in which a parser will split the reasoning from the answer."""
        model.require("generate")
        self.model = model
        self.params = params
        for_engine = _engine_params(model, params)
        self.shared = _core.SharedSampling(for_engine)
        self.stop_strings = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self.rules = _rules(model, params, for_engine, reasoning)
        # The number of extra logprobs per generated token, and per prompt token.
        self.num_candidates = (for_engine.logprobs or 0) + len(params.logprob_token_ids or ())
        self.num_prompt_candidates = for_engine.prompt_logprobs or 0


def _rules(
    model: Model,
    params: SamplingParams,
    sampling: _core.SamplingParams,
    reasoning: ReasoningFormat | None,
) -> "Rules | None":
    if not params.structured_outputs and params.thinking_token_budget is None:
        return None
    from graft.structured.rules import Rules  # llguidance is loaded on first use

    # Text that is not split must fit its grammar as a whole, unless the user asked for reasoning.
    if model.args.reasoning_parser not in (None, AUTO) or params.thinking_token_budget is not None:
        reasoning = reasoning or model.reasoning
    return Rules(
        params.structured_outputs,
        sampling,
        model.tokenizer,
        vocab_size=model.vocab_size,
        eos_token_ids=model.engine.info.eos_token_ids,
        min_tokens=params.min_tokens,
        reasoning=reasoning,
        thinking_token_budget=params.thinking_token_budget,
    )


def _engine_params(model: Model, params: SamplingParams) -> _core.SamplingParams:
    sampling = _core.SamplingParams()
    for name in _FIELDS_PASSED_ON:
        setattr(sampling, name, getattr(params, name))
    sampling.max_tokens = params.max_tokens or INT32_MAX
    # A grammar may allow only an end token, so with a grammar the masks enforce min_tokens instead.
    sampling.min_tokens = 0 if params.structured_outputs else params.min_tokens
    sampling.seed = None if params.seed is None else params.seed % 2**64
    sampling.ignore_eos = bool(params.ignore_eos)
    sampling.logit_bias = params.logit_bias or {}
    sampling.allowed_token_ids = list(set(params.allowed_token_ids or ()))
    sampling.bad_words = _bad_word_ids(model, params.bad_words or [])
    sampling.logprob_token_ids = params.logprob_token_ids or []
    sampling.logprobs = 0 if params.logprob_token_ids else _logprob_count(model, params, "logprobs")
    sampling.prompt_logprobs = _logprob_count(model, params, "prompt_logprobs")
    # The engine knows the end tokens of the model's configs, but not the tokenizer's.
    eos = model.tokenizer.eos_token_id
    stop_token_ids = [i for i in set(params.stop_token_ids or ()) if i < model.vocab_size]
    if not params.ignore_eos and eos is not None and eos < model.vocab_size:
        stop_token_ids.append(eos)
    sampling.stop_token_ids = stop_token_ids
    return sampling


def _logprob_count(model: Model, params: SamplingParams, name: str) -> int | None:
    asked: int | None = getattr(params, name)
    if asked is None:
        return None
    count = model.vocab_size if asked == -1 else asked
    if count > model.max_logprobs:
        raise InvalidRequestError(
            f"{name} asks for {count} candidates per token, but the most allowed is "
            f"{model.max_logprobs}. Ask for fewer, or raise --max-logprobs.",
            name,
        )
    return min(count, model.vocab_size)


def _bad_word_ids(model: Model, words: list[str]) -> list[list[int]]:
    """The token ids of each word, both without and with a leading space."""
    found: list[list[int]] = []
    for word in words:
        if not word.strip(" "):
            raise InvalidRequestError(
                f"bad_words holds {brief(word)}, which is no word. Use logit_bias.", "bad_words"
            )
        bare = word.lstrip(" ")
        found += map(model.tokenizer.encode_within_text, (bare, f" {bare}"))
    return [ids for ids in found if ids and max(ids) < model.vocab_size]
