"""The forms that a prompt may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from graft import _core


class _Extras(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: Sequence[int]


PromptType = str | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, ready for the engine.

    `text` is None if the prompt was given as token ids or was truncated. It contains image markers,
    not the expanded image tokens.
    """

    token_ids: list[int]
    text: str | None = None
    cache_salt: str = ""
    images: Sequence[_core.Image] = ()
    image_token_id: int | None = None  # the token whose embeddings the image features replace
    token_type_ids: Sequence[int] = ()  # which text of a pair each token is from; empty is all 0
    num_skipped_tokens: int = 0  # leading tokens that pooling leaves out
