"""A set-up behind a running OpenAI-compatible server."""

import json
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from graft.base.files import Json
from graft.commands.compare.answers import Answer, Position, Question
from graft.commands.compare.prompts import Example
from graft.errors import GraftError, OptionError, brief
from graft.text.tokenizer import Tokenizer

_NUM_CONNECTIONS = 16
_TIMEOUT = httpx.Timeout(600, connect=10)
_TOKEN_ID = re.compile(r"token_id:(\d{1,9})")
_FLOOR = -9999.0  # as vLLM writes minus infinity
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError)


class ServerError(GraftError):
    """A server cannot be reached, refuses a request, or gives no logprobs."""


class RefusedError(ServerError):
    """The server rejected the request as invalid."""


class Server:
    """A set-up that queries a server.

    Given the other side's `tokenizer`, it asks for token ids, since token texts can lose spaces or
    bytes.
    """

    def __init__(
        self, url: str, model: str | None, api_key: str | None, tokenizer: Tokenizer | None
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
        self.head_labels: list[str] = []
        self._model = self._find_model(model)
        self.description = f"{self._model} at {self._url}"

    def answer(self, question: Question) -> Iterator[tuple[int, Answer]]:
        first, *rest = question.examples
        try:
            yield 0, self._ask(first, question)
        except RefusedError:  # the server may reject vLLM's extra fields, so retry without them
            self._extras = {}
            yield 0, self._ask(first, question)
        pool = ThreadPoolExecutor(_NUM_CONNECTIONS, "graft-compare")
        try:
            yield from enumerate(pool.map(lambda example: self._ask(example, question), rest), 1)
        finally:
            pool.shutdown(cancel_futures=True)
            self._client.close()

    def _find_model(self, wanted: str | None) -> str:
        listing = self._call("models")
        try:
            roots = {str(card["id"]): card.get("root") for card in listing["data"]}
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
        return wanted if wanted in roots else names[0]

    def _ask(self, example: Example, question: Question) -> Answer:
        body: Json = {"model": self._model, "temperature": 0, "max_tokens": question.max_tokens}
        body |= self._extras
        if example.messages:
            route = "chat/completions"
            body |= {"messages": example.messages, "logprobs": True, "top_logprobs": question.top_k}
        else:
            route = "completions"
            body |= {"prompt": example.prompt, "logprobs": question.top_k}
        try:
            reply = self._call(route, body)
        except ServerError as error:
            raise type(error)(f"{example.where}: {error}") from error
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

    def _call(self, route: str, body: Json | None = None) -> Any:  # noqa: ANN401
        where = f"{self._url}/{route}"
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


def _failure(where: str, response: httpx.Response) -> ServerError:
    try:
        fields = response.json()
        cause = str(fields.get("error", fields)["message"])
    except _MALFORMED:
        cause = response.text
    said = f"{where} answered {response.status_code}: {cause[:400]!r}."
    if response.status_code in (400, 422):
        return RefusedError(f"{said} If it allows fewer logprobs, lower --top-k.")
    is_locked = response.status_code in (401, 403)
    return ServerError(f"{said} Check {'--api-key' if is_locked else 'the URL and its log'}.")
