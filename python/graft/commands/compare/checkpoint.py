"""A set-up that runs in this process: a checkpoint with an optional adapter."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from graft import _core
from graft.args.engine import EngineArgs
from graft.base.files import Json
from graft.chat.conversation import Conversation
from graft.commands.compare.answers import LABEL_TASKS, Answer, Position, Question, label_names
from graft.commands.compare.prompts import Example
from graft.commands.compare.statistics import Floats
from graft.commands.screen import quoted
from graft.errors import AdapterError, CheckpointError, OptionError, RequestError
from graft.runtime.engine_runs import greedy_request, pool_to_end, run_to_end
from graft.runtime.loading import load_model, load_text_assets
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.pooling_inputs import Field, InputMaker, InputOptions, truncation_of
from graft.runtime.prompts import PromptOptions, make_prompt
from graft.runtime.scoring import PairOptions, Scoring, Texts
from graft.runtime.tasks import task_names
from graft.text.tokenizer import Tokenizer
from graft.types.inputs import Prompt
from graft.types.pooling_params import PoolingParams

_Result = TypeVar("_Result")
_Work = Callable[[Model, Question], Iterator[_Result]]


class Checkpoint:
    """A set-up that loads its model only while it answers."""

    def __init__(self, args: EngineArgs, name: str, adapter: str | None) -> None:
        self._args = dataclasses.replace(args, logprobs_mode="raw_logprobs")
        self._adapter = adapter
        # Resolve the names now, so that a wrong one fails before the other side has run.
        self._model_path = args.fetch_model()
        facts = self._inspect([args.hub().adapter(adapter)] if adapter else [])
        self.description = f"{name} + {adapter}" if adapter else name
        self.task = next(iter(task_names(facts.tasks)), None)
        self.head_labels = label_names(facts.pooling.labels) if self.task in LABEL_TASKS else []

    def tokenizer(self) -> Tokenizer:
        return load_text_assets(self._args, self._model_path).base.tokenizer

    def answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        yield from self._run(_generate if question.task == "generate" else _classify, question)
        gc.collect()

    def values(self, question: Question) -> Iterator[tuple[int, Floats]]:
        yield from self._run(_embed if question.task == "embed" else _rerank, question)
        gc.collect()

    def _inspect(self, adapters: list[Path]) -> _core.CheckpointFacts | _core.AdapterFacts:
        options = self._args.engine_options(self._model_path)
        options.device = "cpu"
        facts = _core.inspect_checkpoint(options, adapters, False)
        own = facts.adapters[0] if facts.adapters else facts
        if not own.tasks and own.problems:
            raise (AdapterError if facts.adapters else CheckpointError)(own.problems[0].message)
        return own

    def _run(self, work: _Work[_Result], question: Question) -> Iterator[_Result]:
        model = load_model(self._args)
        with contextlib.ExitStack() as stack:
            stack.callback(model.engine.stop)
            stack.callback(model.adapters.close)
            if self._adapter:
                lease = stack.enter_context(model.adapters.add(self._adapter, self._adapter))
                model = model.with_adapter(lease)
                if lease.adapter().handle.is_moved:
                    self.description += " (rebased)"
            if gpu := model.engine.info.gpu_name:  # the other side may run on another device
                self.description += f" on {gpu}"
            yield from work(model, question)


def _generate(model: Model, question: Question) -> Iterator[tuple[int, Answer]]:
    model.require("generate")
    label_ids = [_token_of(label, model.tokenizer) for label in question.labels]
    requests = [_request(model, example, question, label_ids) for example in question.examples]
    for index, outputs in run_to_end(model.engine, requests):
        _require_sound(question.examples[index], outputs[-1].error)
        positions, scores = _generated(outputs, model.tokenizer)
        yield index, Answer(positions, [*scores], len(requests[index].prompt_token_ids))


def _classify(model: Model, question: Question) -> Iterator[tuple[int, Answer]]:
    model.require(question.task)
    info = model.pooling
    kind = model.labels.problem_type if model.labels else None
    if len(info.labels) > 1 and info.activation == "sigmoid":
        kind = "multi_label_classification"
    if kind in ("regression", "multi_label_classification"):
        raise OptionError(
            f"The score head is for {kind}, but only heads that pick one label can be compared."
        )
    for index, logits, prompt in _pool(model, question, PoolingParams(use_activation=False)):
        yield index, Answer.of_logits(logits, label_names(info.labels), len(prompt.token_ids))


def _embed(model: Model, question: Question) -> Iterator[tuple[int, Floats]]:
    model.require("embed")
    return ((index, values) for index, values, _ in _pool(model, question, PoolingParams()))


def _rerank(model: Model, question: Question) -> Iterator[tuple[int, Floats]]:
    options = _input_options(model, question)
    for index, example in enumerate(question.examples):
        query = Texts(Field("query"), [example.text])
        documents = Texts(Field("documents"), example.documents)
        with _blamed(example):
            scoring = Scoring(model, query, documents, options, PairOptions(), PoolingParams())
        for _ in pool_to_end(scoring):
            _require_sound(example, scoring.error)
        yield index, np.array(list(map(scoring.score, range(scoring.num_pairs))))


def _pool(
    model: Model, question: Question, params: PoolingParams
) -> Iterator[tuple[int, Floats, Prompt]]:
    maker, prompts = InputMaker(model, _input_options(model, question)), []
    for example in question.examples:
        with _blamed(example):
            if example.messages:
                prompts.append(_chat_prompt(model, example.messages))
            else:
                prompts += maker.of_sources(Field("prompt"), [example.prompt])
    pooling = Pooling(model, question.task, prompts, params)
    for index in pool_to_end(pooling):
        _require_sound(question.examples[index], pooling.error)
        yield index, pooling.values(index).astype(np.float64), prompts[index]


def _input_options(model: Model, question: Question) -> InputOptions:
    truncation = truncation_of(model, -1 if question.truncates else None, "right")
    return InputOptions(truncation=truncation, remedy="add --truncate")


def _chat_prompt(model: Model, messages: list[Json]) -> Prompt:
    images, text = model.images.of_messages(messages), Conversation(messages).render(model)
    return make_prompt(model, text, PromptOptions(add_special_tokens=False), images)


@contextlib.contextmanager
def _blamed(example: Example) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{example.where}: {error}") from error


def _require_sound(example: Example, error: str | None) -> None:
    if error:
        raise RequestError(f"{example.where}: {error} Run `graft check`.")


def _token_of(label: str, tokenizer: Tokenizer) -> int:
    """The label's token id. Also tried after a newline, since some tokenizers prepend a space."""
    pieces = tokenizer.encode(label, add_special_tokens=False)
    for token_id in pieces + tokenizer.encode(f"\n{label}", add_special_tokens=False):
        if tokenizer.token_bytes(token_id) == label.encode():
            return token_id
    spelt = ", ".join(quoted(tokenizer.token_text(piece)) for piece in pieces)
    raise OptionError(
        f"--labels: {quoted(label)} is not one token of this model, but {spelt or 'none'}. Give "
        "the first token of each label."
    )


def _request(
    model: Model, example: Example, question: Question, label_ids: list[int]
) -> _core.Request:
    with _blamed(example):
        if example.messages:
            prompt = _chat_prompt(model, example.messages)
        else:
            prompt = make_prompt(model, example.prompt, PromptOptions(add_special_tokens=True))
    request = greedy_request(
        prompt.token_ids,
        model.lease.adapter().handle if model.lease else None,
        max_tokens=question.max_tokens,
        logprobs=min(question.top_k, model.vocab_size),
        logprob_token_ids=label_ids,
    )
    request.images, request.image_token_id = list(prompt.images), prompt.image_token_id
    return request


def _generated(
    outputs: list[_core.Output], tokenizer: Tokenizer
) -> tuple[list[Position], list[float]]:
    steps = [step for output in outputs for step in output.logprobs]
    positions = [
        Position.of(zip(map(tokenizer.token_bytes, s.top_token_ids), s.top_logprobs, strict=True))
        for s in steps
    ]
    return positions, steps[0].chosen_logprobs
