"""Beam search as vLLM does it. It sees only token ids and logprobs.

Each beam proposes its likeliest next tokens. Every end token among them finishes a sequence,
and the `width` likeliest of the other extensions are the next beams. Sequences are finally ranked
by logprob / length ** length_penalty, where the length counts an end token but not the prompt.
"""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass

# The possible next tokens of one beam, as (token id, logprob), likeliest first.
Candidates = Sequence[tuple[int, float]]
# The candidates at a position, and the index of the one that was taken.
_Pick = tuple[Candidates, int]


@dataclass(frozen=True, slots=True)
class Beam:
    picks: tuple[_Pick, ...] = ()  # one for each token
    logprob: float = 0.0
    has_ended: bool = False

    @property
    def token_ids(self) -> list[int]:
        return [candidates[index][0] for candidates, index in self.picks]


# A logprob, and the beam and the next token that have it together.
_Extension = tuple[float, Beam, _Pick]


class BeamSearch:
    def __init__(
        self,
        width: int,
        max_tokens: int,
        length_penalty: float,
        end_token_ids: Collection[int],
        *,
        num_candidates: int,
        is_exhaustive: bool,
    ) -> None:
        """The search stops early once `width` finished sequences outrank every beam.

        If `is_exhaustive`, a beam is given the best score that it could still reach, so stopping
        changes nothing. Otherwise it is scored at its present length, as transformers does.
        """
        self.beams = [Beam()]  # empty once the search is over
        self.best: list[Beam] = []  # the finished sequences, best first
        self._width = width
        self._num_candidates = num_candidates  # the rest are only reported
        self._max_tokens = max_tokens
        self._length_penalty = length_penalty
        self._end_token_ids = end_token_ids
        self._is_exhaustive = is_exhaustive

    def advance(self, proposals: Sequence[Candidates]) -> None:
        """Extends the beams by one token. `proposals` has the candidates of each."""
        ending: list[_Extension] = []
        going_on: list[_Extension] = []
        for beam, candidates in zip(self.beams, proposals, strict=True):
            for index, (token_id, logprob) in enumerate(candidates[: self._num_candidates]):
                kind = ending if token_id in self._end_token_ids else going_on
                kind.append((beam.logprob + logprob, beam, (candidates, index)))
        ended = self._likeliest(ending, has_ended=True)
        beams = self._likeliest(going_on, has_ended=False)
        if beams and len(beams[0].picks) == self._max_tokens:
            ended, beams = ended + beams, []
        self.best = heapq.nlargest(self._width, self.best + ended, key=self._score)
        self.beams = beams if beams and self._may_win(beams[0]) else []

    def _likeliest(self, extensions: list[_Extension], *, has_ended: bool) -> list[Beam]:
        kept = heapq.nlargest(self._width, extensions, key=lambda extension: extension[0])
        return [Beam((*beam.picks, pick), logprob, has_ended) for logprob, beam, pick in kept]

    def _score(self, beam: Beam, length: int | None = None) -> float:
        return beam.logprob / float((length or len(beam.picks)) ** self._length_penalty)

    def _may_win(self, beam: Beam) -> bool:
        if len(self.best) < self._width:
            return True
        # A logprob only falls, so the best case is the length that the penalty favours.
        length = self._max_tokens if self._is_exhaustive and self._length_penalty > 0 else None
        return self._score(beam, length) > self._score(self.best[-1])
