"""POST /classify."""

from graft.classification import Classification
from graft.errors import InvalidRequestError
from graft.files import Json
from graft.server.conversation import render_conversation
from graft.server.exchange import list_reply
from graft.server.order import Order, check_count
from graft.server.protocol import ClassifyRequest, each_prompt


class ClassifyExchange:
    def __init__(self, order: Order[ClassifyRequest]) -> None:
        self._order = order
        model, request = order.target.model, order.request
        special = request.add_special_tokens
        if special is None:
            special = request.messages is None
        truncation = request.truncation(model.max_model_len)
        self.generations = [
            Classification(
                model,
                order.prompt(source, special, truncation, num_output_tokens=0),
                use_activation=request.use_activation,
                priority=request.priority,
            )
            for source in _sources(order)
        ]

    def reply(self) -> Json:
        outputs = [one.output() for one in self.generations]
        items = [
            {"label": o.label, "probs": o.probs, "num_classes": o.num_classes} for o in outputs
        ]
        return list_reply("classify", self._order, self.generations, items)


def _sources(order: Order[ClassifyRequest]) -> list[str | list[int]]:
    request = order.request
    if (request.messages is None) == (request.input is None):
        raise InvalidRequestError("Send either input or messages.", "input")
    if request.input is None:
        return [render_conversation(order.target, request)]
    sources = each_prompt("input", request.input)
    check_count("input", len(sources))
    return sources
