"""The three wire forms of logprobs."""

import itertools
from collections.abc import Sequence

from graft.files import Json
from graft.outputs import PositionLogprobs
from graft.text.tokenizer import Tokenizer

_FLOOR = -9999.0


def _finite(logprob: float) -> float:
    """JSON has no infinity. The comparison is false for NaN too."""
    return logprob if logprob > _FLOOR else _FLOOR


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None], offset: int
    ) -> Json:
        """`offset` is the number of characters in the tokens that earlier chunks carried."""
        tokens = [self._name(token_id) for token_id in token_ids]
        return {
            "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
            "token_logprobs": [
                _finite(position[token_id].logprob) if position else None
                for token_id, position in zip(token_ids, positions, strict=True)
            ],
            "tokens": tokens,
            "top_logprobs": [
                self._by_name(position) if position else None for position in positions
            ],
        }

    def for_chat(self, positions: Sequence[PositionLogprobs], num_top: int) -> Json:
        """`num_top` is -1 for every candidate."""
        content = []
        for position in positions:
            entries = [
                {
                    "token": self._name(token_id),
                    "logprob": _finite(candidate.logprob),
                    "bytes": list(self._tokenizer.token_bytes(token_id)),
                }
                for token_id, candidate in position.items()
            ]
            top = entries if num_top == -1 else entries[:num_top]
            content.append({**entries[0], "top_logprobs": top})
        return {"content": content}

    def for_prompt(
        self, positions: Sequence[PositionLogprobs | None] | None
    ) -> list[Json | None] | None:
        if positions is None:
            return None
        return [None if position is None else _by_id(position) for position in positions]

    def _name(self, token_id: int) -> str:
        return (
            f"token_id:{token_id}" if self._tokens_as_ids else self._tokenizer.token_text(token_id)
        )

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        # Where two ids share a text the likelier stays, so the map's maximum is the true one.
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
