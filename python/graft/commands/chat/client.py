"""The two calls that a chat makes to an OpenAI-compatible server."""

import contextlib
import json
from collections.abc import Iterator

import httpx

from graft.base.files import Json
from graft.errors import GraftError, brief

# Only connecting has a timeout: a long prompt on a CPU may take minutes.
_TIMEOUT = httpx.Timeout(None, connect=10)


class ServerError(GraftError):
    """The server cannot be reached, or refused a request."""


class ChatClient:
    def __init__(self, url: str, api_key: str | None = None, socket: str | None = None) -> None:
        """`url` may leave out http:// and /v1."""
        with self._explained(url):
            base = httpx.URL(url if "://" in url else f"http://{url}")
            self._http = httpx.Client(
                base_url=base.join("/v1") if base.path == "/" else base,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                timeout=_TIMEOUT,
                transport=httpx.HTTPTransport(uds=socket) if socket else None,
            )

    def models(self) -> list[str]:
        """The base model first, and then its adapters. Raises if the base cannot chat."""
        with self._reply("GET", "models") as response:
            cards = json.loads(response.read())["data"]
            if cards and "generate" not in cards[0].get("tasks", ["generate"]):
                raise ServerError(
                    f"{brief(cards[0]['id'])} generates no text, so it cannot chat. Serve it with "
                    "`graft serve`, and see docs/guides/embeddings.md for its routes."
                )
            return [str(card["id"]) for card in cards]

    def deltas(self, request: Json) -> Iterator[tuple[str, str]]:
        """Streams (kind, text) pairs, where kind is reasoning, content or finish_reason."""
        with self._reply("POST", "chat/completions", request | {"stream": True}) as response:
            for data in _event_data(response):
                if data == b"[DONE]":
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise ServerError(_message(data))
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    pieces = {
                        "reasoning": delta.get("reasoning") or delta.get("reasoning_content"),
                        "content": delta.get("content"),
                        "finish_reason": choice.get("finish_reason"),
                    }
                    yield from ((kind, str(text)) for kind, text in pieces.items() if text)
            raise ServerError("The server broke off its reply.")

    @contextlib.contextmanager
    def _reply(self, method: str, path: str, body: Json | None = None) -> Iterator[httpx.Response]:
        # json.dumps escapes non-ASCII text, which may be invalid if the terminal is not UTF-8.
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        with (
            self._explained(str(self._http.base_url)),
            self._http.stream(method, path, content=content, headers=headers) as response,
        ):
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise ServerError("The server wants its API key. Give it with --api-key.")
            if not response.is_success:
                raise ServerError(f"{_message(response.read())} (status {response.status_code})")
            yield response

    @staticmethod
    @contextlib.contextmanager
    def _explained(url: str) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(
                f"Cannot reach {brief(url)}: {error}. Start `graft serve` or correct --url, or "
                "name a model to load."
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(
                f"{brief(url)} does not answer as an OpenAI server does. Check --url and --api-key."
            ) from error


def _event_data(response: httpx.Response) -> Iterator[bytes]:
    """Yields the data of each server-sent event.

    httpx's iter_lines() is not used because it also splits at U+2028, which JSON may contain.
    """
    rest = b""
    for piece in response.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line[len(b"data:") :].strip() for line in lines if line.startswith(b"data:"))


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return brief(body.decode(errors="replace"))
