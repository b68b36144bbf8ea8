"""SamplingParams as the engine takes them."""

from graft import _core
from graft.errors import InvalidRequestError, brief
from graft.model import Model
from graft.sampling_params import SamplingParams

_FIELDS_PASSED_ON = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


def engine_sampling(
    model: Model, params: SamplingParams, num_prompt_tokens: int
) -> _core.SamplingParams:
    """All but what differs between the choices of one prompt."""
    sampling = _core.SamplingParams()
    for name in _FIELDS_PASSED_ON:
        setattr(sampling, name, getattr(params, name))
    room = model.max_model_len - num_prompt_tokens
    sampling.max_tokens = min(params.max_tokens or room, room)
    # A grammar may leave nothing but an end token, so there the masks see to min_tokens.
    sampling.min_tokens = 0 if params.structured_outputs else min(params.min_tokens, room)
    sampling.seed = None if params.seed is None else params.seed % 2**64
    sampling.ignore_eos = bool(params.ignore_eos)
    sampling.logit_bias = params.logit_bias or {}
    sampling.allowed_token_ids = params.allowed_token_ids or []
    sampling.bad_words = _bad_word_ids(model, params.bad_words or [])
    sampling.logprob_token_ids = params.logprob_token_ids or []
    sampling.logprobs = 0 if params.logprob_token_ids else logprob_count(model, params, "logprobs")
    # The engine knows the end tokens of the model's configs, but not the tokenizer's.
    eos = model.tokenizer.eos_token_id
    stop_token_ids = list(params.stop_token_ids or [])
    if not params.ignore_eos and eos is not None and eos < model.vocab_size:
        stop_token_ids.append(eos)
    sampling.stop_token_ids = stop_token_ids
    return sampling


def logprob_count(model: Model, params: SamplingParams, name: str) -> int | None:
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
    """Each word as it is written at the start of a line, and after a space."""
    found: list[list[int]] = []
    for word in words:
        if not word.strip(" "):
            raise InvalidRequestError(
                f"bad_words holds {brief(word)}, which is no word. Use logit_bias.", "bad_words"
            )
        bare = word.lstrip(" ")
        found += map(model.tokenizer.encode_within_text, (bare, f" {bare}"))
    return [ids for ids in found if ids and max(ids) < model.vocab_size]
