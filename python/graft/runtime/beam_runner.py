"""Runs beam searches on an engine that knows nothing of them.

Each step of a beam is a request for one token's logprobs, which finds the beam's earlier tokens in
the prefix cache. When a search is over, each of its choices gets one output with all its tokens.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from graft import _core
from graft.errors import GraftError, InvalidRequestError
from graft.runtime.beam_search import Beam, BeamSearch, Candidates
from graft.runtime.generation import Generation
from graft.types.beam_search import BeamSamplingParams

# The engine counts its request ids from 0, and never reaches these.
_FIRST_CHOICE_ID = 2**62


def is_beam_search(generation: Generation) -> bool:
    return isinstance(generation.params, BeamSamplingParams)


class BeamRunner:
    """Stands between the dispatcher and the engine. It is not thread-safe."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._choice_ids = itertools.count(_FIRST_CHOICE_ID)
        self._by_choice: dict[int, _Run] = {}
        self._by_step: dict[int, _Run] = {}

    def submit(
        self, generations: Sequence[Generation], requests: Sequence[_core.Request]
    ) -> list[int]:
        """As the engine's submit(): starts all or none, and returns an id for each choice."""
        runs = list(map(_Run, generations, requests))
        self._submit_steps(runs)
        for run in runs:
            run.choice_ids = list(itertools.islice(self._choice_ids, run.params.n))
            self._by_choice |= dict.fromkeys(run.choice_ids, run)
        return [choice_id for run in runs for choice_id in run.choice_ids]

    def absorb(self, outputs: list[_core.Output]) -> list[_core.Output]:
        """Takes out the steps' outputs, and adds those of the searches that they complete."""
        if not self._by_step:
            return outputs
        kept = []
        for output in outputs:
            if run := self._by_step.get(output.request_id):
                kept += cast("list[_core.Output]", self._record(run, output))
            else:
                kept.append(output)
        return kept

    def abort(self, request_id: int) -> None:
        """Ends the search that has this choice, if there is one."""
        if run := self._by_choice.get(request_id):
            self._close(run)

    def _record(self, run: "_Run", output: _core.Output) -> list["_ChoiceOutput"]:
        if output.finish_reason in (_core.FinishReason.ERROR, _core.FinishReason.ABORT):
            return self._fail(run, output.finish_reason, output.error)
        if not output.logprobs:
            return []
        del self._by_step[output.request_id]
        if not run.record(output):
            return []
        if not run.search.beams:
            self._close(run)
            return run.outputs()
        try:
            self._submit_steps([run])
        except GraftError as error:
            return self._fail(run, _core.FinishReason.ERROR, str(error))
        return []

    def _submit_steps(self, runs: Sequence["_Run"]) -> None:
        step_ids = iter(self._engine.submit([step for run in runs for step in run.steps()]))
        for run in runs:
            run.step_ids = list(itertools.islice(step_ids, len(run.search.beams)))
            self._by_step |= dict.fromkeys(run.step_ids, run)

    def _fail(self, run: "_Run", reason: _core.FinishReason, error: str) -> list["_ChoiceOutput"]:
        self._close(run)
        return [_ChoiceOutput(choice_id, reason, error=error) for choice_id in run.choice_ids]

    def _close(self, run: "_Run") -> None:
        for choice_id in run.choice_ids:
            del self._by_choice[choice_id]
        for step_id in run.step_ids:
            if self._by_step.pop(step_id, None):
                self._engine.abort(step_id)


class _Run:
    """One prompt's search. `whole` is the generation's own request, which is never submitted."""

    def __init__(self, generation: Generation, whole: _core.Request) -> None:
        _check_possible(generation)
        model, self.params = generation.model, cast("BeamSamplingParams", generation.params)
        params, self._whole, self._prompt = self.params, whole, generation.prompt.token_ids
        end_token_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            end_token_ids.update(model.engine.info.eos_token_ids)
            if model.tokenizer.eos_token_id is not None:
                end_token_ids.add(model.tokenizer.eos_token_id)
        self._allowed = list(dict.fromkeys(params.allowed_token_ids or ()))
        room = model.max_model_len - len(self._prompt)
        self.search = BeamSearch(
            params.n,
            min(params.max_tokens or room, room),
            params.length_penalty,
            end_token_ids,
            num_candidates=len(self._allowed) or 2 * params.n,
            is_exhaustive=params.max_tokens is not None,
        )
        self.choice_ids: list[int] = []
        self.step_ids: list[int] = []  # one for each beam
        self._proposals: dict[int, Candidates] = {}  # by step id
        self._first_output: _core.Output | None = None
        self._num_reported = generation.sampling.num_candidates

        # At temperature 1 and with no filter, processed logprobs are the raw ones.
        step = _core.SamplingParams()
        step.max_tokens, step.temperature, step.logprob_token_ids = 1, 1.0, self._allowed
        num_top = min(max(2 * params.n, self._num_reported), model.vocab_size)
        step.logprobs = 0 if self._allowed else num_top
        self._step_sampling = _core.SharedSampling(step)

    def steps(self) -> list[_core.Request]:
        requests = []
        for beam in self.search.beams:
            request = _core.Request()
            for name in (
                "adapter",
                "cache_salt",
                "images",
                "image_token_id",
                "priority",
                "replica",
            ):
                setattr(request, name, getattr(self._whole, name))
            request.prompt_token_ids = self._prompt + beam.token_ids
            request.share_sampling(self._step_sampling)
            requests.append(request)
        return requests

    def record(self, output: _core.Output) -> bool:
        """Returns whether that was the last beam's output, so that the search has advanced."""
        self._first_output = self._first_output or output
        (scores,) = output.logprobs
        pairs = zip(scores.top_token_ids, scores.top_logprobs, strict=True)
        if self._allowed:
            pairs = zip(self._allowed, scores.chosen_logprobs, strict=True)
        self._proposals[output.request_id] = sorted(pairs, key=lambda pair: -pair[1])
        if len(self._proposals) < len(self.step_ids):
            return False
        self.search.advance([self._proposals.pop(step_id) for step_id in self.step_ids])
        return True

    def outputs(self) -> list["_ChoiceOutput"]:
        """A choice is empty if `allowed_token_ids` leaves fewer sequences than choices."""
        assert self._first_output
        beams = itertools.chain(self.search.best, itertools.repeat(Beam()))
        return [
            _ChoiceOutput(
                choice_id,
                _core.FinishReason.STOP if beam.has_ended else _core.FinishReason.LENGTH,
                beam.token_ids,
                [self._token_logprobs(*pick) for pick in beam.picks],
                self._first_output.num_cached_tokens,
                self._first_output.queued_seconds,
            )
            for choice_id, beam in zip(self.choice_ids, beams, strict=False)
        ]

    def _token_logprobs(self, candidates: Candidates, index: int) -> "_TokenLogprobs":
        top = candidates[: self._num_reported]
        token_id, logprob = candidates[index]
        return _TokenLogprobs(
            token_id, logprob, index + 1, [i for i, _ in top], [x for _, x in top]
        )


def _check_possible(generation: Generation) -> None:
    if generation.rules:
        raise InvalidRequestError(
            "Beam search cannot be held to a tool's schema. Use tool_choice auto without strict.",
            "use_beam_search",
        )
    if generation.model.args.logprobs_mode.endswith("logits"):
        raise InvalidRequestError(
            "Beam search adds up logprobs, but --logprobs-mode gives logits.", "use_beam_search"
        )


# These have the fields of the engine's TokenLogprobs and Output, which Python cannot construct.


@dataclass(frozen=True, slots=True)
class _TokenLogprobs:
    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]
    chosen_logprobs: Sequence[float] = ()


@dataclass(frozen=True, slots=True)
class _ChoiceOutput:
    request_id: int
    finish_reason: _core.FinishReason
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[_TokenLogprobs] = field(default_factory=list)
    num_cached_tokens: int = 0
    queued_seconds: float = 0.0
    error: str = ""
    no_token_allowed: bool = False
    prompt_logprobs: Sequence[_TokenLogprobs] = ()
    label_logits: Sequence[float] = ()
