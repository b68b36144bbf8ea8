"""Starts a server on a loopback port, and times requests to it."""

import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from graft.base.files import Json
from graft.commands.bench import processes
from graft.commands.screen import printable
from graft.errors import GraftError, brief

HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 3600
_CHANCE_TOKENS = 4  # random prompts may share a prefix this long by chance


class BenchmarkError(GraftError):
    """A server failed, or its reply does not match the request."""


@dataclass(frozen=True)
class Setup:
    """What a workload needs of a server."""

    num_sequences: int = 1
    sequence_length: int = -1  # -1 is the longest that the model and the memory allow
    num_adapters: int = 0
    prefix_caching: bool = False  # if False, a prefix cache hit is an error


@dataclass(frozen=True)
class Reply:
    """The timing of one completion, in time.perf_counter() seconds."""

    sent: float
    first_token: float
    last_token: float
    num_cached_tokens: int
    top_logprobs: Sequence[float] = ()  # at the first token


class Program(ABC):
    """A server that answers GET /health and streams POST /v1/completions."""

    @abstractmethod
    def command(self, setup: Setup, port: int) -> list[object]: ...

    @abstractmethod
    def request_fields(self, setup: Setup, adapter: int | None) -> Json: ...

    def environment(self, setup: Setup) -> dict[str, str]:
        return {}

    def can_serve(self, setup: Setup) -> bool:
        return True


def adapter_name(index: int) -> str:
    return f"lora-{index}"


@dataclass(frozen=True)
class Graft(Program):
    model: str | os.PathLike[str]
    flags: Sequence[object] = ()
    adapters: Sequence[str | os.PathLike[str]] = ()
    variables: dict[str, str] = field(default_factory=dict, repr=False)

    def command(self, setup: Setup, port: int) -> list[object]:
        words: list[object] = [sys.executable, "-m", "graft", "serve", f"--model={self.model}"]
        words += [f"--max-model-len={setup.sequence_length}", *self.flags]
        for index, path in enumerate(self.adapters[: setup.num_adapters]):
            words += ["--lora-modules", f"{adapter_name(index)}={path}"]
        words += ["--served-model-name", "base", "--enable-prompt-tokens-details"]
        return [*words, "--host", HOST, "--port", port]

    def request_fields(self, setup: Setup, adapter: int | None) -> Json:
        return {"model": "base" if adapter is None else adapter_name(adapter)}

    def environment(self, setup: Setup) -> dict[str, str]:
        return {"VLLM_API_KEY": "", **self.variables}


@dataclass(frozen=True)
class Server:
    program: Program
    setup: Setup
    process: subprocess.Popen[bytes]
    port: int
    started: float

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=_TIMEOUT_SECONDS))

    def is_ready(self) -> bool:
        try:
            with self.connect() as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == http.HTTPStatus.OK
        except ConnectionError:
            return False

    def wait_until_ready(self) -> None:
        while not self.is_ready():
            if self.process.poll() is not None:
                raise BenchmarkError(f"the server ended with status {self.process.returncode}")
            if time.perf_counter() - self.started > _TIMEOUT_SECONDS:
                raise BenchmarkError(f"the server was not ready in {_TIMEOUT_SECONDS} s")
            time.sleep(0.01)

    def stream(self, body: Json) -> list[tuple[float, Json]]:
        """Returns each event of a streamed completion with the time at which it came."""
        with self.connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise BenchmarkError(f"status {response.status}: {response.read()!r}")
            lines = [
                (time.perf_counter(), line) for line in response if line.startswith(b"data: {")
            ]
        return [(at, json.loads(line.removeprefix(b"data: "))) for at, line in lines]

    def complete(
        self,
        prompt: str | list[int],
        length: int,
        adapter: int | None = None,
        num_logprobs: int | None = None,
    ) -> Reply:
        """Generates `length` greedy tokens, and checks the server's counts against the request."""
        body: Json = {"prompt": prompt, "max_tokens": length, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        if num_logprobs is not None:
            body["logprobs"] = num_logprobs
        sent = time.perf_counter()
        events = self.stream(body | self.program.request_fields(self.setup, adapter))
        last = events[-1][1] if events else {}
        usage = last.get("usage") or {}
        num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if (
            usage.get("completion_tokens") != length
            or (isinstance(prompt, list) and usage["prompt_tokens"] != len(prompt))
            or (num_cached > _CHANCE_TOKENS and not self.setup.prefix_caching)
        ):
            outcome = usage or brief(last)
            raise BenchmarkError(f"a request for {length} tokens ended with {outcome}")
        choices = [(at, event["choices"][0]) for at, event in events if event.get("choices")]
        return Reply(sent, choices[0][0], choices[-1][0], num_cached, _top_logprobs(choices[0][1]))

    def peak_memory_mib(self) -> float:
        return processes.peak_memory_mib(self.process.pid)


def _top_logprobs(choice: Json) -> list[float]:
    logprobs: dict[str, Any] = choice.get("logprobs") or {}
    if content := logprobs.get("content"):  # llama.cpp answers in the form of a chat
        return [entry["logprob"] for entry in content[0]["top_logprobs"]]
    return list((logprobs.get("top_logprobs") or [{}])[0].values())


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serve(program: Program, setup: Setup) -> Iterator[Server]:
    port = _free_port()
    command = list(map(str, program.command(setup, port)))
    environment = os.environ | program.environment(setup)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            server = Server(program, setup, process, port, started)
            server.wait_until_ready()
            yield server
        except (BenchmarkError, ConnectionError, TimeoutError, http.client.HTTPException) as error:
            log.seek(0)
            lines = [str(error), "", f"$ {shlex.join(command)}", *log.read().splitlines()[-10:]]
            raise BenchmarkError("\n".join(map(printable, lines))) from error
        finally:
            if process.poll() is None:
                processes.kill_family(process.pid)
            process.wait()
