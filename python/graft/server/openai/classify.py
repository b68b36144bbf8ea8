"""POST /classify."""

from graft.base.files import Json
from graft.errors import InvalidRequestError
from graft.runtime.classification import Classification
from graft.runtime.prompts import make_prompt
from graft.server.openai.bound_request import BoundRequest, check_count
from graft.server.openai.conversation import decode_conversation
from graft.server.openai.exchange import list_reply
from graft.server.openai.protocol import ClassifyRequest, each_prompt
from graft.server.transport.exchange import Exchange


class ClassifyExchange(Exchange):
    def __init__(self, bound: BoundRequest[ClassifyRequest]) -> None:
        self._bound = bound
        model, request = bound.target.model, bound.request
        special = request.add_special_tokens
        if special is None:
            special = request.messages is None
        truncation = request.truncation(model.max_model_len)
        options = bound.prompt_options(special, truncation, num_output_tokens=0)
        self.generations: list[Classification] = [
            Classification(
                model,
                make_prompt(model, source, options, bound.images),
                use_activation=request.use_activation,
                priority=request.priority,
            )
            for source in _sources(bound)
        ]

    def reply(self) -> Json:
        outputs = [one.output() for one in self.generations]
        items = [
            {"label": o.label, "probs": o.probs, "num_classes": o.num_classes} for o in outputs
        ]
        return list_reply("classify", self._bound, self.generations, items)


def _sources(bound: BoundRequest[ClassifyRequest]) -> list[str | list[int]]:
    request = bound.request
    if (request.messages is None) == (request.input is None):
        raise InvalidRequestError("Send either input or messages.", "input")
    if request.input is None:
        return [decode_conversation(request, bound.target.args).render(bound.target.model)]
    sources = each_prompt("input", request.input)
    check_count("input", len(sources))
    return sources
