"""POST /v1/decisions: answers each question from the logprobs of a reply's first token."""

import json
import math
import string
from collections.abc import Sequence

from graft.base.files import Json
from graft.errors import InvalidRequestError, brief
from graft.parsers.reasoning_formats import MessageFormat
from graft.runtime.generation import Generation
from graft.runtime.model import Model
from graft.runtime.prompts import make_prompt
from graft.runtime.sampling import Sampling
from graft.server.openai.bound_request import BoundRequest
from graft.server.openai.conversation import decode_conversation, thinking_switches
from graft.server.openai.decision_protocol import (
    ChoiceQuestion,
    DecisionRequest,
    Question,
    ScoreQuestion,
)
from graft.server.openai.protocol import ConversationFields
from graft.server.transport.exchange import Exchange
from graft.text.tokenizer import Tokenizer
from graft.types.sampling_params import SamplingParams

# How much of the prompt is tokenized again with each label. No token is this long.
_CONTEXT_CHARACTERS = 256
_MIN_LOGPROB = -9999.0  # in place of -inf, so that differences are numbers


class DecisionExchange(Exchange):
    """Each question is a prompt that begins with the input, so all share its cache blocks."""

    def __init__(self, bound: BoundRequest[DecisionRequest]) -> None:
        self._bound = bound
        model, request = bound.target.model, bound.request
        model.require("generate")
        if model.args.logprobs_mode.endswith("logits"):
            raise InvalidRequestError(
                "A decision needs logprobs, but --logprobs-mode gives logits."
            )
        self.generations: list[Generation] = []
        self._label_ids: list[list[list[int]]] = []  # for each question and label
        evidence, options = request.input_text(), bound.prompt_options(add_special_tokens=False)
        for question in request.questions:
            labels, wording = _posed(question)
            text = self._render(f"{evidence}\n\n{wording}")
            prompt = make_prompt(model, text, options, bound.images)
            self._label_ids.append(_label_ids(model.tokenizer, text[-_CONTEXT_CHARACTERS:], labels))
            wanted = [token_id for token_ids in self._label_ids[-1] for token_id in token_ids]
            # At temperature 1 and with no filter, processed logprobs are the raw ones.
            params = SamplingParams(max_tokens=1, logprob_token_ids=wanted, detokenize=False)
            self.generations.append(Generation(Sampling(model, params), prompt, request.priority))

    def reply(self) -> Json:
        each = zip(self._bound.request.questions, self.generations, self._label_ids, strict=True)
        answers = [_answer(question, *_read(one, ids)) for question, one, ids in each]
        num_input = sum(len(one.prompt.token_ids) for one in self.generations)
        num_cached = sum(one.num_cached_tokens for one in self.generations)
        usage = {
            "input_tokens": num_input,
            "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
            "output_tokens": len(answers),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": num_input + len(answers),
        }
        return {"model": self._bound.target.name, "answers": answers, "usage": usage}

    def _render(self, text: str) -> str:
        target, urls = self._bound.target, self._bound.request.image_urls().values()
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        content = [*images, {"type": "text", "text": text}] if images else text
        fields = ConversationFields(
            messages=[{"role": "user", "content": content}],
            chat_template_kwargs=thinking_switches(False),
        )
        prompt = decode_conversation(fields, target.args).render(target.model)
        return prompt + _end_of_reasoning(target.model, prompt)


def _end_of_reasoning(model: Model, prompt: str) -> str:
    """What must follow the prompt for the answer to come next, if the template left it out."""
    reasoning = model.reasoning
    phase = reasoning.phase_after(prompt) if reasoning else "closed"
    if isinstance(reasoning, MessageFormat) and phase == "undecided":
        return reasoning.answer_header
    return f"{reasoning.end}\n\n" if reasoning and phase == "open" else ""


def _posed(question: Question) -> tuple[Sequence[str], str]:
    """The label of each possible answer, and the question as the model reads it."""
    labels: Sequence[str] = ("yes", "no")
    options: list[tuple[str, str]] = []
    request = "Reply with just yes or no."
    if isinstance(question, ChoiceQuestion):
        options = [
            (json.dumps(c.value, ensure_ascii=False), c.description) for c in question.choices
        ]
        if len(dict(options)) < len(options):
            raise InvalidRequestError("A question's choices must all differ.", "questions")
        labels = string.ascii_uppercase[: len(options)]
        request = "Reply with just the letter of the best option."
    elif isinstance(question, ScoreQuestion):
        options = [(level.label, level.description) for level in question.levels]
        labels = string.digits[: len(options)]
        request = "Reply with just the number of the level that fits best."
    lines = [
        f"{label}. {name} ({description})" if description else f"{label}. {name}"
        for label, (name, description) in zip(labels, options, strict=False)
    ]
    return labels, "\n".join([question.text, *lines, request])


def _label_ids(tokenizer: Tokenizer, context: str, labels: Sequence[str]) -> list[list[int]]:
    """For each label, the tokens that mean it at the start of the reply.

    They are its spellings that take one token, or if there are none its first token.
    """
    before = tokenizer.encode(context, add_special_tokens=False)

    def added_by(text: str) -> list[int]:
        token_ids = tokenizer.encode(context + text, add_special_tokens=False)
        return token_ids[len(before) :] if token_ids[: len(before)] == before else []

    found: list[list[int]] = []
    for label in labels:
        spellings = [f"{space}{word}" for space in ("", " ") for word in (label, label.title())]
        whole = {ids[0] for ids in map(added_by, dict.fromkeys(spellings)) if len(ids) == 1}
        token_ids = sorted(whole) or added_by(label)[:1]
        if not token_ids or any(set(token_ids).intersection(other) for other in found):
            raise InvalidRequestError(
                f"This model has no token of its own for the answer {brief(label)}, so it cannot "
                "decide. Use a chat completion with structured_outputs.choice.",
                "model",
            )
        found.append(token_ids)
    return found


def _read(generation: Generation, label_ids: list[list[int]]) -> tuple[list[float], float]:
    """Each label's probability among the labels, and the likeliest one's among all tokens."""
    (position,) = generation.choices[0].take().logprobs or []
    logprobs = [[max(_MIN_LOGPROB, position[i].logprob) for i in ids] for ids in label_ids]
    peak = max(map(max, logprobs))
    weights = [sum(math.exp(value - peak) for value in values) for values in logprobs]
    return [weight / sum(weights) for weight in weights], min(1.0, max(weights) * math.exp(peak))


def _answer(question: Question, shares: list[float], confidence: float) -> Json:
    head = {"type": question.type, "name": question.name}
    if isinstance(question, ChoiceQuestion):
        options: list[Json] = [{"value": choice.value} for choice in question.choices]
        verdict = {"choice": options[shares.index(max(shares))]["value"]}
    elif isinstance(question, ScoreQuestion):
        options = [{"value": i, "label": level.label} for i, level in enumerate(question.levels)]
        verdict = {"score": sum(i * share for i, share in enumerate(shares))}
    else:
        return head | {"probability": shares[0]}
    listed = [one | {"probability": share} for one, share in zip(options, shares, strict=True)]
    return head | verdict | {"probabilities": listed, "confidence": confidence}
