"""Token ids to text, one token at a time."""

import codecs
import copy
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graft.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Incrementally decodes the tokens that follow a prompt.

    A character is emitted once its last byte has arrived, and never changes afterwards. Only
    invalid UTF-8 becomes U+FFFD.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt_token_ids: Sequence[int],
        skip_special_tokens: bool,
        markers: Collection[str] = (),
    ) -> None:
        """The special tokens among `markers` are never skipped: a parser waits for them."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._markers = {tokenizer.special_ids_by_text.get(marker) for marker in markers}
        self._at_start = all(token_id in self._skipped for token_id in prompt_token_ids)
        self._utf8 = _Utf8Decoder(errors="replace")

    def fork(self) -> "Detokenizer":
        """A copy for another choice of the same prompt. Call it before the first push()."""
        other = copy.copy(self)
        other._utf8 = _Utf8Decoder(errors="replace")
        return other

    def push(self, token_id: int) -> str:
        if token_id in self._skipped and token_id not in self._markers:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._at_start and data:
            self._at_start = False
            data = self._tokenizer.first_token_bytes(token_id)
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
