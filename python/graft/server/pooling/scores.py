"""POST /score and POST /rerank."""

import dataclasses

from graft.base.files import Json
from graft.runtime.scoring import PairOptions, Scoring, Texts
from graft.server.openai.bound_request import BoundRequest, check_count
from graft.server.openai.exchange import model_fields
from graft.server.pooling.exchange import PoolingExchange, input_options
from graft.server.pooling.protocol import PairFields, RerankRequest, ScoreRequest
from graft.server.transport.json_pieces import Rows
from graft.types.pooling_params import PoolingParams

_REMEDY = "set truncate_prompt_tokens to -1, or set max_tokens_per_doc"


class _PairExchange(PoolingExchange):
    pooling: Scoring

    def __init__(self, bound: BoundRequest[PairFields], names: tuple[str, str]) -> None:
        """`names` are the fields of the queries and of the documents."""
        request = bound.request
        queries = _texts(request, names[0], "max_tokens_per_query")
        self._documents = _texts(request, names[1], "max_tokens_per_doc")
        instruction = {} if request.instruction is None else {"instruction": request.instruction}
        defaults = bound.target.args.default_chat_template_kwargs or {}
        scoring = Scoring(
            bound.target.model,
            queries,
            self._documents,
            dataclasses.replace(input_options(bound, request.prompt_name), remedy=_REMEDY),
            PairOptions(template_variables=defaults | instruction | request.chat_template_kwargs),
            PoolingParams(request.use_activation),
            request.priority,
        )
        super().__init__(bound, scoring, is_packed=True)

    def _scores(self) -> list[float]:
        return list(map(self.pooling.score, range(self.pooling.num_pairs)))


class ScoreExchange(_PairExchange):
    def __init__(self, bound: BoundRequest[ScoreRequest]) -> None:
        super().__init__(bound, bound.request.names())

    def reply(self) -> Json:
        each = enumerate(self._scores())
        return self._list(
            "score", Rows({"index": i, "object": "score", "score": x} for i, x in each)
        )


class RerankExchange(_PairExchange):
    def __init__(self, bound: BoundRequest[RerankRequest]) -> None:
        super().__init__(bound, ("query", "documents"))
        self._request = bound.request

    def reply(self) -> Json:
        scores, num_tokens = self._scores(), self.pooling.num_prompt_tokens
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self._request.top_n or None]
        return {
            "id": f"rerank-{self._bound.id}",
            **model_fields(self._bound.target),
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            "results": Rows(self._result(index, scores[index]) for index in best),
        }

    def _result(self, index: int, score: float) -> Json:
        document = {"document": {"text": self._documents.texts[index], "multi_modal": None}}
        shown = document if self._request.return_documents else {}
        return {"index": index, **shown, "relevance_score": score}


def _texts(request: PairFields, name: str, limit: str) -> Texts:
    given = getattr(request, name)
    if isinstance(given, list) and given:
        check_count(name, len(given))
    return Texts.of(name, given, limit, vars(request))
