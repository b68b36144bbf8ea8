"""The forms that a prompt may take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict


class _Salted(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: Sequence[int]


PromptType = str | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class Prompt:
    """A prompt as the engine will see it. `text` is None if it was given as token ids."""

    token_ids: list[int]
    text: str | None = None
    cache_salt: str = ""
