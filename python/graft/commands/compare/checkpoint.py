"""A set-up that runs in this process: a checkpoint with an optional adapter."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Sequence

import numpy as np

from graft import _core
from graft.args.engine import EngineArgs
from graft.chat.conversation import Conversation
from graft.commands.compare.answers import Answer, Position, Question
from graft.commands.compare.prompts import Example
from graft.commands.screen import quoted
from graft.errors import AdapterError, OptionError, RequestError
from graft.runtime.engine_runs import greedy_request, run_to_end
from graft.runtime.loading import load_model, load_text_assets
from graft.runtime.model import Model
from graft.runtime.prompts import PromptOptions, make_prompt
from graft.text.tokenizer import Tokenizer


class Checkpoint:
    """A set-up that loads its model only for the duration of answer()."""

    def __init__(self, args: EngineArgs, name: str, adapter: str | None) -> None:
        self._args = dataclasses.replace(args, logprobs_mode="raw_logprobs")
        self._adapter = adapter
        # Resolve the names now, so that a wrong one fails before the other side has run.
        self._model_path = args.fetch_model()
        if adapter:
            args.hub().adapter(adapter)
        self.description = f"{name} + {adapter}" if adapter else name
        self.head_labels: list[str] = []

    def tokenizer(self) -> Tokenizer:
        return load_text_assets(self._args, self._model_path).base.tokenizer

    def answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        yield from self._load_and_answer(question)
        gc.collect()

    def _load_and_answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        model = load_model(self._args)
        with contextlib.ExitStack() as stack:
            stack.callback(model.engine.stop)
            stack.callback(model.adapters.close)
            if self._adapter:
                lease = stack.enter_context(model.adapters.add(self._adapter, self._adapter))
                model = model.with_adapter(lease)
                self.head_labels = _head_labels(model, self._adapter)
                if lease.adapter().handle.is_moved:
                    self.description += " (rebased)"
            if gpu := model.engine.info.gpu_name:  # the other side may run on another device
                self.description += f" on {gpu}"
            yield from self._answers(model, question)

    def _answers(self, model: Model, question: Question) -> Iterator[tuple[int, Answer]]:
        labels = () if self.head_labels else question.labels
        label_ids = [_token_of(label, model.tokenizer) for label in labels]
        requests = [_request(model, example, question, label_ids) for example in question.examples]
        for index, outputs in run_to_end(model.engine, requests):
            if outputs[-1].error:
                raise RequestError(
                    f"{question.examples[index].where}: {outputs[-1].error} Run `graft check`."
                )
            if self.head_labels:
                positions, scores = _classified(outputs[-1].label_logits, self.head_labels)
            else:
                positions, scores = _generated(outputs, model.tokenizer)
            yield index, Answer(positions, [*scores], len(requests[index].prompt_token_ids))


def _head_labels(model: Model, adapter: str) -> list[str]:
    if model.labels is None:
        return []
    if model.labels.problem_type in ("regression", "multi_label_classification"):
        raise AdapterError(
            f"{adapter}: its score head is for {model.labels.problem_type}, but only heads that "
            "pick one label can be compared."
        )
    names = model.labels.names if len(model.labels.names) > 1 else (None, None)
    return [str(index) if name is None else name for index, name in enumerate(names)]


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
    try:
        if messages := example.messages:
            images = model.images.of_messages(messages)
            text = Conversation(messages).render(model)
            prompt = make_prompt(model, text, PromptOptions(add_special_tokens=False), images)
        else:
            prompt = make_prompt(model, example.prompt, PromptOptions(add_special_tokens=True))
    except RequestError as error:
        raise RequestError(f"{example.where}: {error}") from error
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


def _classified(logits: list[float], names: Sequence[str]) -> tuple[list[Position], list[float]]:
    # A single logit means a sigmoid head.
    both = np.array(logits if len(logits) > 1 else [0, *logits])
    logprobs = (both - np.logaddexp.reduce(both)).tolist()
    return [Position.of(zip(map(str.encode, names), logprobs, strict=True))], logprobs
