"""POST /classify."""

import time
import uuid

from graft.classification import Classification
from graft.errors import InvalidRequestError
from graft.files import Json
from graft.prompts import make_prompt
from graft.server.context import Target
from graft.server.exchange import MAX_SEQUENCES, usage_of
from graft.server.protocol import ClassifyRequest, each_prompt


class ClassifyExchange:
    """One request and its reply. The constructor raises whatever is wrong with the request."""

    def __init__(self, target: Target, request: ClassifyRequest, header_id: str | None) -> None:
        self._name = target.name
        self._id = f"classify-{header_id or request.request_id or uuid.uuid4().hex}"
        model, special = target.model, request.add_special_tokens
        prompts = [
            make_prompt(
                model,
                source,
                add_special_tokens=request.messages is None if special is None else special,
                cache_salt=request.cache_salt,
                truncation=request.truncation(model.max_model_len),
                num_output_tokens=0,
            )
            for source in _sources(target, request)
        ]
        self.generations = [
            Classification(model, prompt, use_activation=request.use_activation)
            for prompt in prompts
        ]

    def reply(self) -> Json:
        outputs = [one.output() for one in self.generations]
        return {
            "id": self._id,
            "object": "list",
            "created": int(time.time()),
            "model": self._name,
            "data": [
                {"index": i, "label": one.label, "probs": one.probs, "num_classes": one.num_classes}
                for i, one in enumerate(outputs)
            ],
            "usage": usage_of(sum(len(one.prompt.token_ids) for one in self.generations), 0),
        }


def _sources(target: Target, request: ClassifyRequest) -> list[str | list[int]]:
    if request.messages is not None and request.input is None:
        text = target.model.chat_template.render(
            request.messages,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            variables=request.chat_template_kwargs,
        )
        return [text]
    if request.messages is not None or request.input is None:
        raise InvalidRequestError("Send either input or messages.", "input")
    sources = each_prompt("input", request.input)
    if len(sources) > MAX_SEQUENCES:
        raise InvalidRequestError(
            f"input may hold {MAX_SEQUENCES} prompts, not {len(sources)}. Split the request.",
            "input",
        )
    return sources
