"""A set-up behind a running OpenAI-compatible server."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urljoin

import httpx
import numpy as np

from graft.base.files import Json
from graft.commands.compare.answers import Answer, Position, Question, label_names
from graft.commands.compare.prompts import Example
from graft.commands.compare.statistics import Floats
from graft.errors import GraftError, OptionError, brief
from graft.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")

_NUM_CONNECTIONS = 16
_TIMEOUT = httpx.Timeout(600, connect=10)
_TOKEN_ID = re.compile(r"token_id:(\d{1,9})")
_FLOOR = -9999.0  # as vLLM writes minus infinity
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError)


class ServerError(GraftError):
    """A server cannot be reached, refuses a request, or gives no logprobs or values."""


class RefusedError(ServerError):
    """The server rejected the request as invalid."""


class Server:
    """A set-up that queries a server.

    Given the other side's `tokenizer`, it asks for token ids, since token texts can lose spaces or
    bytes. Replies do not name all of a head's labels, so those are `head_labels`, or else numbers.
    """

    def __init__(
        self,
        url: str,
        model: str | None,
        api_key: str | None,
        tokenizer: Tokenizer | None,
        head_labels: Sequence[str] = (),
    ) -> None:
        try:
            base = httpx.URL(url.rstrip("/"))
            base = base if base.path.strip("/") else base.copy_with(path="/v1")
            headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
            self._client = httpx.Client(base_url=base, headers=headers, timeout=_TIMEOUT)
        except (httpx.InvalidURL, UnicodeError) as error:
            raise OptionError(f"The server's URL or --api-key is not valid: {error}") from error
        self._url = str(base.copy_with(userinfo=b"", query=None))
        self._tokenizer = tokenizer
        # vLLM's extra fields. Without this one, vLLM applies the generation config's penalty.
        self._extras: Json = {"repetition_penalty": 1}
        if tokenizer:
            self._extras["return_tokens_as_token_ids"] = True
        self.head_labels = list(head_labels)
        self._model, self.task = self._find_model(model)
        self.description = f"{self._model} at {self._url}"

    def answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        return self._ask_all(self._ask if question.task == "generate" else self._classify, question)

    def values(self, question: Question) -> Iterator[tuple[int, Floats]]:
        return self._ask_all(self._embed if question.task == "embed" else self._rerank, question)

    def _ask_all(
        self, ask: Callable[[Example, Question], _Result], question: Question
    ) -> Iterator[tuple[int, _Result]]:
        first, *rest = question.examples
        try:
            yield 0, ask(first, question)
        except RefusedError:  # the server may reject vLLM's extra fields, so retry without them
            self._extras = {}
            yield 0, ask(first, question)
        pool = ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-compare")
        try:
            yield from enumerate(pool.map(lambda example: ask(example, question), rest), 1)
        finally:
            pool.shutdown(cancel_futures=True)
            self._client.close()

    def _find_model(self, wanted: str | None) -> tuple[str, str | None]:
        """Its name, and its task if the server lists that. An unread adapter has its base's."""
        listing = self._call("models")
        try:
            roots = {str(card["id"]): card.get("root") for card in listing["data"]}
            tasks = {str(c["id"]): str(c["tasks"][0]) for c in listing["data"] if c.get("tasks")}
            names = [name for name, root in roots.items() if wanted in (None, name, root)]
        except _MALFORMED as error:
            raise ServerError(
                f"{self._url}/models: is no list of models. Check the URL."
            ) from error
        if not names:
            raise ServerError(
                f"{self._url}: serves {brief(list(roots))}, but not {brief(wanted)}. Name one of "
                "those with --model-a or --model-b."
            )
        name = wanted if wanted in roots else names[0]
        return name, tasks.get(name, tasks.get(next(iter(roots))))

    def _ask(self, example: Example, question: Question) -> Answer:
        body: Json = {"model": self._model, "temperature": 0, "max_tokens": question.max_tokens}
        body |= self._extras
        if example.messages:
            route = "chat/completions"
            body |= {"messages": example.messages, "logprobs": True, "top_logprobs": question.top_k}
        else:
            route = "completions"
            body |= {"prompt": example.prompt, "logprobs": question.top_k}
        reply = self._call_for(example, route, body)
        try:
            positions = self._positions(reply["choices"][0]["logprobs"])
            listed = positions[0].by_token()
            scores = [listed.get(label.encode()) for label in question.labels]
            return Answer(positions, scores, (reply.get("usage") or {}).get("prompt_tokens"))
        except _MALFORMED as error:
            raise ServerError(
                f"{example.where}: {self._url}/{route} gave no top logprobs, but {brief(reply)}. "
                "Use a server that has them."
            ) from error

    def _embed(self, example: Example, question: Question) -> Floats:
        values, _ = self._pool(
            example, question, "embeddings", _input_of(example), lambda r: r["data"][0]["embedding"]
        )
        return values

    def _rerank(self, example: Example, question: Question) -> Floats:
        def read(reply: Json) -> list[float]:
            scores = {one["index"]: one["relevance_score"] for one in reply["results"]}
            return [scores[index] for index in range(len(example.documents))]

        fields = {"query": example.prompt, "documents": example.documents}
        return self._pool(example, question, "rerank", fields, read)[0]

    def _classify(self, example: Example, question: Question) -> Answer:
        # vLLM has these two routes beside /v1, and not under it.
        route, key = ("classify", "probs") if question.task == "classify" else ("pooling", "data")
        fields = _input_of(example) | {"use_activation": False}
        if route == "pooling":
            fields["task"] = question.task
        logits, count = self._pool(
            example, question, f"../{route}", fields, lambda reply: reply["data"][0][key]
        )
        numbered = label_names([""] * logits.shape[-1])
        self.head_labels = self.head_labels or list(question.labels) or numbered
        if len(self.head_labels) != len(numbered):
            raise ServerError(
                f"{self._url}: gives {len(numbered)} labels, not those of {brief(self.head_labels)}"
                ". Give both sides the same classifier."
            )
        return Answer.of_logits(logits, self.head_labels, count)

    def _pool(
        self,
        example: Example,
        question: Question,
        route: str,
        fields: Json,
        read: Callable[[Json], object],
    ) -> tuple[Floats, int | None]:
        """The values that `read` finds in the reply, and the number of tokens."""
        truncation = {"truncate_prompt_tokens": -1} if question.truncates else {}
        reply = self._call_for(example, route, {"model": self._model} | fields | truncation)
        try:
            values = np.array(read(reply), np.float64)
            num_axes = 2 if question.task == "token_classify" else 1
            if values.ndim != num_axes or not values.size or not np.isfinite(values).all():
                raise ValueError("these are no values")
            return values, (reply.get("usage") or {}).get("prompt_tokens")
        except _MALFORMED as error:
            raise ServerError(
                f"{example.where}: {self._url_of(route)} gave no finite values, but "
                f"{brief(reply)}. Check the URL and --task."
            ) from error

    def _positions(self, logprobs: Json) -> list[Position]:
        """The positions up to and including the first whose token is not the greedy choice."""
        if "content" in logprobs:
            chosen = [(step["token"], step.get("bytes")) for step in logprobs["content"]]
            tops = [step["top_logprobs"] for step in logprobs["content"]]
            steps = [[(c["token"], c.get("bytes"), c["logprob"]) for c in top] for top in tops]
        else:
            chosen = [(token, None) for token in logprobs.get("tokens", ())]
            tops = logprobs["top_logprobs"]
            steps = [[(token, None, logprob) for token, logprob in top.items()] for top in tops]
        if not all(steps) or any(math.isnan(each[2]) for step in steps for each in step):
            raise ValueError("a position has no numbers")
        positions = [
            Position.of((self._bytes_of(*token), max(logprob, _FLOOR)) for *token, logprob in step)
            for step in steps
        ]
        for count, (position, token) in enumerate(zip(positions, chosen, strict=False), 1):
            if position.tokens[0] != self._bytes_of(*token):
                return positions[:count]
        return positions

    def _bytes_of(self, token: str, spelt: list[int] | None) -> bytes:
        if self._tokenizer and (match := _TOKEN_ID.fullmatch(token)):
            return self._tokenizer.token_bytes(int(match[1]))
        return token.encode(errors="replace") if spelt is None else bytes(spelt)

    def _url_of(self, route: str) -> str:
        return urljoin(f"{self._url}/", route)

    def _call_for(self, example: Example, route: str, body: Json) -> Any:  # noqa: ANN401
        try:
            return self._call(route, body)
        except ServerError as error:
            raise type(error)(f"{example.where}: {error}") from error

    def _call(self, route: str, body: Json | None = None) -> Any:  # noqa: ANN401
        where = self._url_of(route)
        try:
            if body is None:
                response = self._client.get(route)
            else:
                headers = {"Content-Type": "application/json"}
                response = self._client.post(route, content=json.dumps(body), headers=headers)
        except httpx.HTTPError as error:
            raise ServerError(
                f"{where}: no answer ({error or type(error).__name__}). Check the URL, and that "
                "the server is running."
            ) from error
        if not response.is_success:
            raise _failure(where, response)
        try:
            return response.json()
        except ValueError as error:
            raise ServerError(f"{where}: the answer is not JSON. Check the URL.") from error


def _input_of(example: Example) -> Json:
    if example.messages:
        return {"messages": example.messages, "add_generation_prompt": True}
    return {"input": example.prompt}


def _failure(where: str, response: httpx.Response) -> ServerError:
    try:
        fields = response.json()
        cause = str(fields.get("error", fields)["message"])
    except _MALFORMED:
        cause = response.text
    said = f"{where} answered {response.status_code}: {cause[:400]!r}."
    if response.status_code in (400, 422):
        if where.endswith("completions"):
            return RefusedError(f"{said} If it allows fewer logprobs, lower --top-k.")
        return RefusedError(f"{said} Check --task, or if the input is too long, add --truncate.")
    is_locked = response.status_code in (401, 403)
    return ServerError(f"{said} Check {'--api-key' if is_locked else 'the URL and its log'}.")
