"""LLM's methods for embeddings, classes and scores."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from graft.errors import InvalidRequestError, brief
from graft.library import calls, pooling_calls
from graft.library.calls import LoRAArgument, one_per_prompt
from graft.library.interrupts import deferred_interrupts
from graft.library.pooling_calls import TokenizationKwargs, request_output
from graft.library.progress import Progress, UseTqdm
from graft.library.session import Session
from graft.runtime.model import Model
from graft.runtime.pooling import Pooling
from graft.runtime.scoring import PairOptions, Scoring, Texts, check_pairing
from graft.types.inputs import PromptType
from graft.types.lora_request import AnyLoRA
from graft.types.outputs import (
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from graft.types.pooling_params import PoolingParams, PoolingTask

_P = TypeVar("_P", bound=Pooling)
Prompts = PromptType | Sequence[PromptType]
ParamsArgument = PoolingParams | Sequence[PoolingParams] | None
ScoreInput = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

_EXTRA_KWARGS = ("max_tokens_per_query", "max_tokens_per_doc", "chat_template_kwargs")


class PoolingMethods:
    """Each runs all its inputs together, and returns their outputs in order.

    `pooling_params` and `lora_request` take one value for all inputs, or a list with one for each.
    Too long an input is refused, unless `truncate_prompt_tokens` is a length, or -1 for the most.
    """

    _session: Session

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: ParamsArgument = None,
        lora_request: LoRAArgument = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: TokenizationKwargs = None,
        cache_salt: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        done = self._encode(
            prompts, "embed", pooling_params, lora_request, use_tqdm, tokenization, cache_salt
        )
        return [
            request_output(
                EmbeddingRequestOutput, name, one, [i], EmbeddingOutput(one.values(i).tolist())
            )
            for name, one, i in done
        ]

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: ParamsArgument = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRAArgument = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: TokenizationKwargs = None,
        cache_salt: str | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Scores each prompt with the score head of its adapter, or else of the model."""
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        done = self._encode(
            prompts, "classify", pooling_params, lora_request, use_tqdm, tokenization, cache_salt
        )
        return [
            request_output(ClassificationRequestOutput, name, one, [i], one.classification(i))
            for name, one, i in done
        ]

    def encode(
        self,
        prompts: Prompts,
        pooling_params: ParamsArgument = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRAArgument = None,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: TokenizationKwargs = None,
        cache_salt: str | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Gives numpy arrays. The default task is the one that the model or adapter is for."""
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        done = self._encode(
            prompts, pooling_task, pooling_params, lora_request, use_tqdm, tokenization, cache_salt
        )
        return [pooling_calls.plain_output(*one) for one in done]

    def reward(
        self,
        prompts: Prompts,
        /,
        *,
        pooling_params: ParamsArgument = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRAArgument = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: TokenizationKwargs = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """As encode(), but by default a head gives its logits, which are the rewards."""
        return self.encode(
            prompts,
            pooling_params or PoolingParams(use_activation=False),
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            truncate_prompt_tokens=truncate_prompt_tokens,
            tokenization_kwargs=tokenization_kwargs,
        )

    def score(
        self,
        data_1: ScoreInput,
        data_2: ScoreInput,
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRAArgument = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: TokenizationKwargs = None,
        chat_template: str | None = None,
        cache_salt: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each text of `data_2` against one query, or against its own in `data_1`.

        A cross-encoder reads each pair. An embedding model gives the cosine of the two texts.
        """
        params = pooling_calls.checked(pooling_params)
        tokenization = _with_truncation(tokenization_kwargs, truncate_prompt_tokens)
        extra = params.extra_kwargs or {}
        if unknown := extra.keys() - _EXTRA_KWARGS:
            raise InvalidRequestError(
                f"extra_kwargs takes {', '.join(_EXTRA_KWARGS)}, not {brief(unknown.pop())}.",
                "extra_kwargs",
            )
        queries = Texts.of("data_1", data_1, "max_tokens_per_query", extra)
        documents = Texts.of("data_2", data_2, "max_tokens_per_doc", extra)
        check_pairing(queries, documents)
        pair_options = PairOptions(chat_template, extra.get("chat_template_kwargs") or {})

        def prepare(model: Model, indexes: list[int]) -> Scoring:
            options = pooling_calls.input_options(model, params, tokenization, cache_salt)
            own = queries if len(queries.texts) == 1 else queries.part(indexes)
            return Scoring(model, own, documents.part(indexes), options, pair_options, params)

        loras = one_per_prompt("lora_request", lora_request, len(documents.texts))
        return [
            request_output(
                ScoringRequestOutput, name, one, one.inputs_of(i), ScoringOutput(one.score(i))
            )
            for name, one, i in self._pool(prepare, [(lora, 0) for lora in loras], use_tqdm)
        ]

    def _encode(
        self,
        prompts: Prompts,
        task: PoolingTask | None,
        params: ParamsArgument,
        loras: LoRAArgument,
        use_tqdm: UseTqdm,
        tokenization: TokenizationKwargs,
        salt: str | None,
    ) -> list[tuple[str, Pooling, int]]:
        fields = list(map(calls.prompt_fields, calls.each_prompt(prompts)))
        each_params = one_per_prompt("pooling_params", params, len(fields))
        each_lora = one_per_prompt("lora_request", loras, len(fields))

        def prepare(model: Model, indexes: list[int]) -> Pooling:
            own = pooling_calls.checked(each_params[indexes[0]], task)
            options = pooling_calls.input_options(model, own, tokenization, salt)
            images = {i: model.images.of_data(*calls.image_arguments(fields[i])) for i in indexes}
            inputs = {index: fields[index] for index in indexes}
            return pooling_calls.to_pooling(model, inputs, images, own, options)

        return self._pool(
            prepare, list(zip(each_lora, map(id, each_params), strict=True)), use_tqdm
        )

    def _pool(
        self,
        prepare: Callable[[Model, list[int]], _P],
        keys: Sequence[tuple[AnyLoRA | None, int]],
        use_tqdm: UseTqdm,
    ) -> list[tuple[str, _P, int]]:
        """Inputs with equal keys share a Pooling. Gives each one's id, Pooling and place in it."""
        ids = self._session.request_ids(len(keys))
        groups: dict[AnyLoRA | None, dict[int, list[int]]] = {}
        for index, (lora, rest) in enumerate(keys):
            groups.setdefault(lora, {}).setdefault(rest, []).append(index)
        done: dict[int, tuple[str, _P, int]] = {}

        def run_round(models: Mapping[AnyLoRA | None, Model]) -> None:
            poolings = []
            for lora, model in models.items():
                for indexes in groups[lora].values():
                    poolings.append(pooling := prepare(model, indexes))
                    calls.trace(pooling, ids[indexes[0]], lora)
                    done.update((i, (ids[i], pooling, place)) for place, i in enumerate(indexes))
            self._pool_to_end(poolings, progress, len(done))

        with contextlib.closing(Progress(use_tqdm, len(keys))) as progress:
            self._session.run_in_rounds(groups, run_round)
        return [done[index] for index in range(len(keys))]

    def _pool_to_end(
        self, poolings: Sequence[Pooling], progress: Progress, num_by_end: int
    ) -> None:
        session = self._session
        with deferred_interrupts() as allow_interrupt:
            request_ids = session.dispatcher.submit_poolings(poolings)
            try:
                while poolings:
                    allow_interrupt()
                    session.poll()
                    poolings = [one for one in poolings if not one.finish_reason]
                    progress.reach(num_by_end - sum(one.num_unfinished for one in poolings))
            finally:
                session.dispatcher.abort(request_ids)


def _with_truncation(kwargs: TokenizationKwargs, size: int | None) -> TokenizationKwargs:
    return kwargs if size is None else {**(kwargs or {}), "truncate_prompt_tokens": size}
