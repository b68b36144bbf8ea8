"""Scores pairs of a query and a document: with a cross-encoder, or by their embeddings."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graft.errors import InvalidRequestError, brief
from graft.runtime.input_template import InputTemplate
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.pooling_inputs import Field, InputMaker, InputOptions, prompt_name_for
from graft.runtime.prompts import Truncation
from graft.types.inputs import Prompt
from graft.types.pooling_params import PoolingParams
from graft.types.sampling_params import INT32_MAX, checked_integer

if TYPE_CHECKING:
    from graft.types.outputs import Values


@dataclass(frozen=True)
class Texts:
    """The queries or the documents."""

    field: Field
    texts: Sequence[str]
    max_tokens: int | None = None  # each is cut to this many, or to what fits

    @staticmethod
    def of(name: str, given: object, limit_name: str, settings: Mapping[str, Any]) -> "Texts":
        """`settings` may hold the limit, for which 0 is none."""
        limit = checked_integer(limit_name, settings.get(limit_name) or 0, 0, INT32_MAX)
        return Texts(Field(name), texts_of(name, given), limit or None)

    def part(self, indexes: Sequence[int]) -> "Texts":
        texts = [self.texts[index] for index in indexes]
        return Texts(Field(self.field.name, indexes), texts, self.max_tokens)


@dataclass(frozen=True)
class PairOptions:
    template: str | None = None  # replaces the model's
    template_variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def texts_of(name: str, given: Any) -> list[str]:  # noqa: ANN401
    """Reads one text or a list. A text may also be {"text": ...}, or {"content": [text parts]}."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    items = list(given) if is_many else [given]
    if not items:
        raise InvalidRequestError(f"{name} is an empty list. Send at least one text.", name)
    return [one if isinstance(one, str) else _text_of(name, i, one) for i, one in enumerate(items)]


def check_pairing(queries: Texts, documents: Texts) -> None:
    if len(queries.texts) not in (1, len(documents.texts)):
        raise InvalidRequestError(
            f"{queries.field.name} has {len(queries.texts)} texts and {documents.field.name} has "
            f"{len(documents.texts)}. Send one query for all documents, or one for each.",
            queries.field.name,
        )


class Scoring(Pooling):
    """A cross-encoder's inputs are the pairs. An embedder's are the queries, then the documents."""

    def __init__(
        self,
        model: Model,
        queries: Texts,
        documents: Texts,
        options: InputOptions,
        pair_options: PairOptions,
        params: PoolingParams,
        priority: int = 0,
    ) -> None:
        task = _task_of(model)
        check_pairing(queries, documents)
        self.num_pairs = len(documents.texts)
        if task == "classify":
            prompts = _pairs(model, queries, documents, options, pair_options)
        else:
            name = options.prompt_name and prompt_name_for(model, "document")
            for_documents = dataclasses.replace(options, prompt_name=name)
            prompts = _apart(model, queries, options) + _apart(model, documents, for_documents)
        super().__init__(model, task, prompts, params, priority)

    def inputs_of(self, pair: int) -> list[int]:
        num_queries = len(self.prompts) - self.num_pairs
        return [pair % num_queries, num_queries + pair] if num_queries else [pair]

    def score(self, pair: int) -> float:
        """NaN if an input did not finish."""
        values = list(map(self.values, self.inputs_of(pair)))
        if not all(one.size for one in values):
            return math.nan
        if self.task == "classify":
            return float(values[0][0])
        query, document = (one.astype(float) for one in values)
        return _max_similarity(query, document) if self.is_by_token else _cosine(query, document)


def _cosine(a: "Values", b: "Values") -> float:
    scale = math.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / scale) if scale else 0.0


def _max_similarity(query: "Values", document: "Values") -> float:
    """Late interaction: each of the query's tokens counts its best match in the document."""
    return float((query @ document.T).max(axis=1).sum())


def _task_of(model: Model) -> str:
    task = model.tasks[0] if model.tasks else None
    if task in ("embed", "token_embed") or (task, len(model.pooling.labels)) == ("classify", 1):
        return str(task)
    raise model.refusal("score")


def _apart(model: Model, side: Texts, options: InputOptions) -> list[Prompt]:
    if side.max_tokens:
        most = options.truncation.max_tokens if options.truncation else model.max_model_len
        size = min(most, side.max_tokens + model.tokenizer.frame.size)
        options = dataclasses.replace(options, truncation=Truncation(size, "right"))
    return InputMaker(model, options).of_sources(side.field, side.texts)


def _pairs(
    model: Model, queries: Texts, documents: Texts, options: InputOptions, pair: PairOptions
) -> list[Prompt]:
    maker = InputMaker(model, options)
    field = dataclasses.replace(documents.field, suffix=" with its query")
    firsts, seconds = (maker.checked_texts(one.field, one.texts) for one in (queries, documents))
    template = InputTemplate.for_pairs(model, pair.template, pair.template_variables)
    if template is None and not _joins_texts(model):
        return maker.of_pairs(field, firsts, seconds, (queries.max_tokens, documents.max_tokens))
    if documents.max_tokens and not options.truncation:
        fitting = Truncation(model.max_model_len, "right")
        maker = InputMaker(model, dataclasses.replace(options, truncation=fitting))
    firsts, seconds = _shortened(model, queries), _shortened(model, documents)
    pairs = ((firsts[index % len(firsts)], text) for index, text in enumerate(seconds))
    if template:
        return maker.of_template(field, template, pairs)
    return maker.of_texts(field, maker.bounded(field, map("".join, pairs)))


def _joins_texts(model: Model) -> bool:
    """vLLM gives a language model that was made a classifier a pair as one text."""
    overrides = model.args.hf_overrides or {}
    return not overrides.get("use_sep_token", "classifier_from_token" not in overrides)


def _shortened(model: Model, side: Texts) -> Sequence[str]:
    if not (size := side.max_tokens):
        return side.texts
    size = min(size, model.max_model_len)
    each = zip(side.texts, model.tokenizer.encode_bare(side.texts, size), strict=True)
    return [model.tokenizer.decode(ids[:size]) if len(ids) > size else text for text, ids in each]


def _text_of(name: str, index: int, item: object) -> str:
    parts = item.get("content", [item]) if isinstance(item, Mapping) else None
    if isinstance(parts, list) and parts:
        texts: list[Any] = [isinstance(part, Mapping) and part.get("text") for part in parts]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise InvalidRequestError(
        f'{name}[{index}] must be a string or {{"text": ...}}, not {brief(item)}. Only text is '
        "scored.",
        name,
    )
