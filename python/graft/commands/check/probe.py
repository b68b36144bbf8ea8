"""Runs built-in questions and answers through a model that pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graft.commands.check.reading import TEXT, NotFiniteError
from graft.commands.check.report import Difference, Retrieval
from graft.commands.similarity import cosines
from graft.runtime.engine_runs import pool_to_end
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.pooling_inputs import Field, InputMaker, InputOptions, truncation_of
from graft.runtime.scoring import PairOptions, Scoring, Texts
from graft.types.inputs import Prompt
from graft.types.pooling_params import PoolingParams

if TYPE_CHECKING:
    from graft.types.outputs import Values

_PAIRS = {
    "When does the bakery open?": "Fresh bread is sold from six in the morning.",
    "What do bees make?": "The insects turn the nectar of flowers into honey.",
    "How do I repair a flat bicycle tire?": "Take off the wheel, patch the tube and pump it up.",
    "Why does it rain?": "Water vapor cools in the clouds and falls as drops.",
    "Which planet is the largest?": "Jupiter is bigger than any other that circles the sun.",
    "What helps against a headache?": "Rest, drink some water and take a painkiller.",
}
_QUESTIONS, _ANSWERS = list(_PAIRS), list(_PAIRS.values())
_RAW = PoolingParams(use_activation=False)


@dataclass(frozen=True)
class Probe:
    """What the model's default task gives, with no normalization or activation."""

    task: str
    prompt: Prompt
    values: "Values"  # [rows, size]
    retrieval: Retrieval | None  # if the model can rank

    @property
    def is_near_chance(self) -> bool:
        """Only of an embedder, since a head with one label may not score relevance."""
        found = self.retrieval if self.task == "embed" else None
        return found is not None and 2 * found.num_right < found.num_questions


def probed_prompt(model: Model) -> Prompt:
    """A pair if the model scores pairs, and else a text."""
    if _is_cross_encoder(model):
        return _scoring(model, _QUESTIONS[:1], _ANSWERS[:1]).prompts[0]
    text = TEXT.partition(". The")[0]
    return InputMaker(model, _options(model)).of_texts(Field("text"), [text])[0]


def probe(model: Model) -> Probe:
    task, prompt = model.tasks[0], probed_prompt(model)
    pooling = Pooling(model, task, [prompt], _RAW)
    _finish(pooling)
    # A language model's adapter with one label is seldom a reranker, and the pairs would take long.
    ranks = task == "embed" or (_is_cross_encoder(model) and not model.base_generates)
    retrieval = _retrieval(model) if ranks else None
    return Probe(task, prompt, np.atleast_2d(pooling.values(0)), retrieval)


def difference(task: str, a: "Values", b: "Values") -> Difference | None:
    """Takes [rows, size] twice. None if they are empty, not finite, or of different shapes."""
    if a.shape != b.shape or not a.size or not np.isfinite([a, b]).all():
        return None
    if task.endswith("embed"):
        return Difference(cosine=float(cosines(a, b).min()))
    same = float(np.mean(a.argmax(axis=1) == b.argmax(axis=1))) if a.shape[1] > 1 else None
    return Difference(label_agreement=same, max_logit_change=float(np.abs(a - b).max()))


def _retrieval(model: Model) -> Retrieval:
    num_right = 0
    for index, question in enumerate(_QUESTIONS):
        scoring = _scoring(model, [question], _ANSWERS)
        _finish(scoring)
        num_right += max(range(len(_ANSWERS)), key=scoring.score) == index
    return Retrieval(num_right, len(_QUESTIONS))


def _is_cross_encoder(model: Model) -> bool:
    return model.tasks[0] == "classify" and len(model.pooling.labels) == 1


def _options(model: Model) -> InputOptions:
    return InputOptions(truncation=truncation_of(model, -1, "right"))


def _scoring(model: Model, queries: Sequence[str], documents: Sequence[str]) -> Scoring:
    sides = Texts(Field("queries"), queries), Texts(Field("documents"), documents)
    return Scoring(model, *sides, _options(model), PairOptions(), _RAW)


def _finish(pooling: Pooling) -> None:
    for _ in pool_to_end(pooling):
        if pooling.error:
            raise NotFiniteError(pooling.error)
