"""Turns text or token ids into a validated prompt. Every API goes through here."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

from graft import _core
from graft.errors import InvalidRequestError, brief
from graft.images.markers import Markers
from graft.runtime.model import Model
from graft.text.framing import Side, cut
from graft.types.inputs import Prompt
from graft.types.sampling_params import checked_token_ids


@dataclass(frozen=True)
class Truncation:
    max_tokens: int
    side: Side

    def apply(self, token_ids: list[int]) -> list[int]:
        return cut(token_ids, self.max_tokens, self.side)


@dataclass(frozen=True)
class PromptOptions:
    add_special_tokens: bool
    cache_salt: str | None = None
    truncation: Truncation | None = None
    num_output_tokens: int = 1  # output tokens that must fit in the context after the prompt
    max_source_length: int | None = None  # in characters or ids, before any truncation


def make_prompt(
    model: Model,
    source: str | Iterable[int],
    options: PromptOptions,
    images: Sequence[_core.Image] = (),
) -> Prompt:
    """Tokenizes `source` if it is text, and checks that the result fits the model's context."""
    truncation, num_output_tokens = options.truncation, options.num_output_tokens
    if options.max_source_length and isinstance(source, Sized):
        check_length("prompt", source, options.max_source_length)
    text = None
    tokens = model.images.tokens if images else None
    markers = Markers(tokens, model.tokenizer, images) if tokens else None
    if isinstance(source, str):
        text = checked_text("prompt", source)
        if truncation is None and model.tokenizer.surely_exceeds(text, model.max_model_len):
            raise _too_long(model, f"{len(text)} characters", num_output_tokens)
        expanded = markers.expand_text(text) if markers else text
        source = model.tokenizer.encode(expanded, options.add_special_tokens)
    elif markers:
        source = markers.expand_ids(checked_token_ids("prompt", source, model.vocab_size))
    token_ids = checked_token_ids("prompt", source, model.vocab_size)
    if truncation and len(token_ids) > truncation.max_tokens:
        token_ids, text = truncation.apply(token_ids), None
    if markers:
        markers.check(token_ids)
    if not token_ids:
        raise InvalidRequestError("prompt is empty: it must hold at least one token.", "prompt")
    if len(token_ids) + num_output_tokens > model.max_model_len:
        raise _too_long(model, f"{len(token_ids)} input tokens", num_output_tokens)
    salt = checked_text("cache_salt", options.cache_salt or "")
    return Prompt(token_ids, text, salt, images, markers.feature_token_id if markers else None)


def check_length(name: str, source: Sized, limit: int) -> None:
    if len(source) > limit:
        raise InvalidRequestError(
            f"{name} has a length of {len(source)}. Whatever the maximum context length, it may "
            f"have at most {limit} characters or ids. Shorten it.",
            name,
        )


def checked_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{name} must be a string, not {brief(text)}.", name)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode: character {error.start} is half of a surrogate pair.",
            name,
        ) from error
    return text


def _too_long(model: Model, size: str, num_output_tokens: int) -> InvalidRequestError:
    # Clients match on the words "maximum context length".
    return InvalidRequestError(
        f"This model's maximum context length is {model.max_model_len} tokens, but the prompt has "
        f"{size} and the output needs room for {num_output_tokens} more. Shorten the prompt or "
        "lower max_tokens.",
        "input_tokens",
    )
