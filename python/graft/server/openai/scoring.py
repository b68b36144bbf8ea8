"""POST /generative_scoring."""

import math

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.generation import Generation
from graft.runtime.prompts import check_length, make_prompt
from graft.runtime.sampling import Sampling
from graft.server.openai.bound_request import (
    MAX_TEXT_CHARACTERS,
    BoundRequest,
    check_count,
)
from graft.server.openai.exchange import list_reply
from graft.server.openai.protocol import ScoringRequest
from graft.server.transport.exchange import Exchange
from graft.types.sampling_params import MAX_LOGPROB_TOKEN_IDS, SamplingParams, checked_token_ids


class ScoringExchange(Exchange):
    """For the query joined with each item, the probability that the first label comes next."""

    def __init__(self, bound: BoundRequest[ScoringRequest]) -> None:
        self._bound = bound
        model, request = bound.target.model, bound.request
        labels = checked_token_ids("label_token_ids", request.label_token_ids, model.vocab_size)
        self._labels = list(dict.fromkeys(labels))
        if not 0 < len(self._labels) <= MAX_LOGPROB_TOKEN_IDS:
            raise InvalidRequestError(
                f"label_token_ids must hold from 1 to {MAX_LOGPROB_TOKEN_IDS} ids.",
                "label_token_ids",
            )
        if not request.apply_softmax and model.args.logprobs_mode.endswith("logits"):
            raise InvalidRequestError(
                "apply_softmax must be true while --logprobs-mode gives logits.", "apply_softmax"
            )
        check_count("items", len(request.items))
        # At temperature 1 and with no filter, processed logprobs are the raw ones.
        params = SamplingParams(max_tokens=1, logprob_token_ids=self._labels, detokenize=False)
        sampling = Sampling(model, params)
        query = self._token_ids("query", request.query, request.add_special_tokens)
        options = bound.prompt_options(add_special_tokens=False)
        self.generations: list[Generation] = []
        for given in request.items:
            item = self._token_ids("items", given, add_special_tokens=False)
            prompt = make_prompt(
                model, item + query if request.item_first else query + item, options
            )
            self.generations.append(Generation(sampling, prompt, request.priority))

    def reply(self) -> Json:
        items = [{"object": "score", "score": self._score(one)} for one in self.generations]
        return list_reply("generative-scoring", self._bound, self.generations, items)

    def _token_ids(self, name: str, source: str | list[int], add_special_tokens: bool) -> list[int]:
        check_length(name, source, MAX_TEXT_CHARACTERS)
        if isinstance(source, str):
            return self._bound.target.model.tokenizer.encode(source, add_special_tokens)
        return source

    def _score(self, generation: Generation) -> float:
        (position,) = generation.choices[0].take().logprobs or []
        values = [position[label].logprob for label in self._labels]
        if not self._bound.request.apply_softmax:
            return math.exp(values[0])
        weights = [math.exp(value - max(values)) for value in values]
        return weights[0] / sum(weights)
