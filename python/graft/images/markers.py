"""Replaces each image marker in a prompt with that image's tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graft import _core
from graft.errors import InvalidRequestError

if TYPE_CHECKING:
    from graft.text.tokenizer import Tokenizer


class Markers:
    """Expands one prompt's image markers, unless a transformers processor already has."""

    def __init__(
        self, tokens: _core.ImageTokens, tokenizer: "Tokenizer", images: Sequence[_core.Image]
    ) -> None:
        self._tokens = tokens
        self._tokenizer = tokenizer
        self._images = images
        self._num_features = sum(image.num_tokens for image in images)
        ids = self._encode(tokens.feature_token)
        if len(ids) != 1 or tokens.feature_token_id not in (None, ids[0]):
            raise _invalid(
                f"The tokenizer does not have the model's image token {tokens.feature_token}, or "
                "gives it another id than config.json. Use the model's own tokenizer."
            )
        self.feature_token_id = ids[0]

    def expand_text(self, text: str) -> str:
        if self._is_expanded(text.count(self._tokens.feature_token)):
            return text
        first, *rest = text.split(self._tokens.marker)
        self._check_markers(len(rest))
        pairs = zip(self._images, rest, strict=True)
        return first + "".join(image.text + after for image, after in pairs)

    def expand_ids(self, ids: list[int]) -> list[int]:
        if self._is_expanded(ids.count(self.feature_token_id)):
            return ids
        # An image's text can merge with its neighbours, and a marker can be several tokens.
        text, marker = self._tokenizer.decode(ids), self._encode(self._tokens.marker)
        if len(marker) != 1 or self._encode(text) == ids:
            return self._encode(self.expand_text(text))
        self._check_markers(ids.count(marker[0]))
        texts = (image.text for image in self._images)
        return [new for i in ids for new in (self._encode(next(texts)) if i in marker else [i])]

    def check(self, ids: list[int]) -> None:
        """Checks that the final prompt, `ids`, has one image token for each image feature."""
        found = ids.count(self.feature_token_id)
        if found != self._num_features:
            remedy = (
                "Do not truncate images away."
                if found < self._num_features
                else "Take that token out of the text."
            )
            raise _invalid(
                f"The prompt holds {self._tokens.feature_token} {found} times, but its images "
                f"need it {self._num_features} times. {remedy}"
            )

    def _is_expanded(self, num_features: int) -> bool:
        return num_features == self._num_features > len(self._images)

    def _check_markers(self, count: int) -> None:
        if count != len(self._images):
            raise _invalid(
                f"The prompt holds the image marker {self._tokens.marker} {count} times, but comes "
                f"with {len(self._images)} images. Write {self._tokens.placeholder} once for each "
                "image; in a chat, leave it out of the text, since the template adds it."
            )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "prompt")
