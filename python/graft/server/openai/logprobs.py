"""The three wire forms of logprobs."""

import itertools
from collections.abc import Iterable, Sequence

from graft.base.files import Json
from graft.server.transport.json_pieces import Rows
from graft.text.tokenizer import Tokenizer
from graft.types.outputs import PositionLogprobs

_FLOOR = -9999.0


def _finite(logprob: float) -> float:
    """Clamps -inf and NaN to _FLOOR, since JSON can represent neither."""
    return logprob if logprob > _FLOOR else _FLOOR


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def for_completion(
        self,
        token_ids: Sequence[int],
        logprobs: Sequence[float | None],
        positions: Iterable[PositionLogprobs | None],
        offset: int,
    ) -> Json:
        """`offset` is the number of characters in the tokens that earlier chunks carried."""
        tokens = [self._name(token_id) for token_id in token_ids]
        return {
            "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
            "token_logprobs": [None if one is None else _finite(one) for one in logprobs],
            "tokens": tokens,
            "top_logprobs": Rows(self._by_name(one) if one else None for one in positions),
        }

    def for_chat(self, positions: Iterable[PositionLogprobs], num_top: int) -> Json:
        """`num_top` is -1 for every candidate."""
        return {"content": Rows(self._chat_entry(one, num_top) for one in positions)}

    def for_prompt(self, positions: Iterable[PositionLogprobs] | None) -> Rows | None:
        """`positions` begin with the second token."""
        return None if positions is None else Rows(itertools.chain([None], map(_by_id, positions)))

    def _chat_entry(self, position: PositionLogprobs, num_top: int) -> Json:
        entries = [
            {
                "token": self._name(token_id),
                "logprob": _finite(candidate.logprob),
                "bytes": list(self._tokenizer.token_bytes(token_id)),
            }
            for token_id, candidate in position.items()
        ]
        return {**entries[0], "top_logprobs": entries if num_top == -1 else entries[:num_top]}

    def _name(self, token_id: int) -> str:
        return (
            f"token_id:{token_id}" if self._tokens_as_ids else self._tokenizer.token_text(token_id)
        )

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        # If two ids have the same text, keep the higher logprob, so the map's maximum is correct.
        values: dict[str, float] = {}
        for token_id, candidate in position.items():
            name = self._name(token_id)
            values[name] = max(values.get(name, _FLOOR), _finite(candidate.logprob))
        return values


def _by_id(position: PositionLogprobs) -> Json:
    return {
        str(token_id): {
            "logprob": _finite(candidate.logprob),
            "rank": candidate.rank,
            "decoded_token": candidate.decoded_token,
        }
        for token_id, candidate in position.items()
    }
