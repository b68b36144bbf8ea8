"""POST /classify."""

from graft.base.files import Json
from graft.runtime.pooling import Pooling
from graft.server.pooling.exchange import BoundInputs, PoolingExchange, input_prompts
from graft.server.pooling.protocol import ClassifyRequest
from graft.server.transport.json_pieces import Rows
from graft.types.pooling_params import PoolingParams


class ClassifyExchange(PoolingExchange):
    def __init__(self, bound: BoundInputs[ClassifyRequest]) -> None:
        model, request = bound.target.model, bound.request
        task = model.pooling_task("classify")
        prompts, params = (
            input_prompts(bound, request.prompt_name),
            PoolingParams(request.use_activation),
        )
        super().__init__(bound, Pooling(model, task, prompts, params, request.priority))

    def reply(self) -> Json:
        outputs = enumerate(map(self.pooling.classification, self._indexes))
        items = (
            {"index": index, "label": one.label, "probs": one.probs, "num_classes": one.num_classes}
            for index, one in outputs
        )
        return self._list("classify", Rows(items))
