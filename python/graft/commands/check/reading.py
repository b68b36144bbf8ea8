"""Measures how well a model predicts a built-in text."""

import contextlib
import math
import statistics
from dataclasses import dataclass

from graft import _core
from graft.commands.divergence import kl_divergence
from graft.errors import RequestError
from graft.runtime.engine_runs import greedy_request, run_to_end
from graft.runtime.model import Model

# Plain words and no facts, so that any model that knows English can predict much of the text.
TEXT = (
    "The bakery on the corner opens at six in the morning. By then the baker has been at work for "
    "three hours, and the smell of fresh bread has reached the other side of the street. The first "
    "customers are people on their way to the train station. They buy a cup of coffee and "
    "something to eat, say a few words about the weather, and hurry on.\n\n"
    "Later in the day it is much quieter. An old man sits at the table by the window and reads the "
    "newspaper from the first page to the last. When school is over, the children come in to spend "
    "their pocket money, and it takes them a long time to make up their minds. At the end of the "
    "day the baker sweeps the floor, turns off the lights, locks the door and goes home."
)
_REQUEST = [{"role": "user", "content": "Describe a day at a small bakery."}]
_TOP_K = 64
# A loss above this fraction of log(vocab_size), the loss of uniform guessing, is near chance. With
# 128,000 tokens a perplexity of 1,000 gives 0.59. A sound 135M model at 4 bits gives 0.24.
_NEAR_CHANCE_SHARE = 0.6


class NotFiniteError(RequestError):
    """The engine failed the request, which it does only for an output that is not finite."""


@dataclass(frozen=True)
class Passage:
    context: list[int]
    text: list[int]  # the tokens that are scored

    def fitted(self, vocab_size: int, max_model_len: int) -> "Passage":
        context, text = ([i for i in ids if i < vocab_size] for ids in (self.context, self.text))
        return Passage(context, text[: max(max_model_len - len(context) - 1, 0)])


@dataclass(frozen=True)
class Reading:
    passage: Passage
    steps: list[_core.TokenLogprobs]

    @property
    def loss(self) -> float:
        return -statistics.fmean(step.logprob for step in self.steps)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 100))

    def is_near_chance(self, vocab_size: int) -> bool:
        return self.loss > _NEAR_CHANCE_SHARE * math.log(vocab_size)

    def kl_of(self, other: "Reading") -> float:
        def top(step: _core.TokenLogprobs) -> dict[int, float]:
            return dict(zip(step.top_token_ids, step.top_logprobs, strict=True))

        return statistics.fmean(map(kl_divergence, map(top, self.steps), map(top, other.steps)))


def passages(model: Model) -> list[Passage]:
    """The text alone and as a chat reply, since some tuned models predict only the latter well."""
    tokenizer = model.tokenizer
    text = tokenizer.encode(TEXT, add_special_tokens=False)
    start = tokenizer.encode("")[:1]
    found = [Passage(start, text) if start else Passage(text[:1], text[1:])]
    with contextlib.suppress(RequestError):  # the model has no chat template
        prompt = model.chat_template.render(_REQUEST, variables={"enable_thinking": False})
        found.append(Passage(tokenizer.encode(prompt, add_special_tokens=False), text))
    fitted = (passage.fitted(model.vocab_size, model.max_model_len) for passage in found)
    return [passage for passage in fitted if passage.context and passage.text]


def read(model: Model, passage: Passage, adapter: _core.Adapter | None = None) -> Reading:
    top_k = min(_TOP_K, adapter.vocab_size if adapter else model.vocab_size)
    request = greedy_request(passage.context + passage.text, adapter, prompt_logprobs=top_k)
    ((_, outputs),) = run_to_end(model.engine, [request])
    if outputs[-1].error:
        raise NotFiniteError(outputs[-1].error)
    return Reading(passage, outputs[0].prompt_logprobs[-len(passage.text) :])
