"""Leads a reply that is a series of messages up to the text that its grammar constrains."""

from collections.abc import Sequence

from graft.parsers.reasoning_formats import MESSAGE_START, MessageFormat, Phase
from graft.structured.thinking import Thinking
from graft.text.tokenizer import Tokenizer


class Preamble:
    """Allows one message of reasoning, and then only the header of a constrained message.

    `headers` are those with which the grammar can start. If there are none, the grammar describes
    the body of the answer.
    """

    def __init__(
        self,
        messages: MessageFormat,
        phase: Phase,
        tokenizer: Tokenizer,
        budget: int | None,
        headers: Sequence[str],
    ) -> None:
        self._messages = messages
        self._encode = tokenizer.encode_within_text
        self._headers = headers
        self._thinking = Thinking(messages, "open", tokenizer, budget, has_grammar=True)
        # The headers that are still possible, each with the tokens left to write. Empty in the body
        # of the reasoning.
        self._ways: dict[str, list[int]] = {}
        if phase == "undecided":
            self._offer_headers("")
            self._ways[messages.start] = self._encode(messages.start)
        elif phase == "closed":
            self._offer_headers(f"{messages.end}{MESSAGE_START}assistant")

    def next_tokens(self) -> set[int] | None:
        """None while the model may write anything."""
        if self._ways:
            return {token_ids[0] for token_ids in self._ways.values()}
        forced = self._thinking.forced_token()
        return None if forced is None else {forced}

    def push(self, token_id: int) -> list[int] | None:
        """None until the preamble ends, and then the tokens of it that the grammar must consume."""
        if not self._ways:
            if self._thinking.push(token_id) is not None:
                self._offer_headers(f"{MESSAGE_START}assistant")
            return None
        self._ways = {header: ids[1:] for header, ids in self._ways.items() if ids[0] == token_id}
        header = next((header for header, ids in self._ways.items() if not ids), None)
        if header == self._messages.start:
            self._ways = {}
        elif header:
            return self._encode(header) if self._headers else []
        return None

    def _offer_headers(self, lead: str) -> None:
        headers = self._headers or [self._messages.answer_header]
        self._ways = {header: self._encode(lead + header) for header in headers}
