"""Starts graft or llama-server on a loopback port, and times requests to either."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shape import adapter_name

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 300
REPLY_TIMEOUT_SECONDS = 3600


class BenchmarkError(Exception):
    """A server failed, or did other work than it was asked to."""


@dataclass(frozen=True)
class Setup:
    """How both servers are started. Workloads with equal setups share them."""

    num_sequences: int
    sequence_length: int
    num_adapters: int = 0
    prefix_caching: bool = False
    peer_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reply:
    """The times are those of time.perf_counter()."""

    sent: float
    first_token: float
    last_token: float
    num_cached_tokens: int


@dataclass(frozen=True)
class Program(ABC):
    executable: Path
    model: Path  # the adapters lie beside it
    num_threads: int
    extra_flags: Sequence[str]

    @abstractmethod
    def flags(self, setup: Setup) -> list[object]: ...

    @abstractmethod
    def request_fields(self, setup: Setup, adapter: int | None) -> dict[str, Any]: ...


class Graft(Program):
    def flags(self, setup: Setup) -> list[object]:
        flags: list[object] = ["serve", self.model, "--served-model-name", "base"]
        flags += ["--num-threads", self.num_threads, "--max-num-seqs", setup.num_sequences]
        flags += ["--max-model-len", setup.sequence_length, "--enable-prompt-tokens-details"]
        if not setup.prefix_caching:
            flags.append("--no-enable-prefix-caching")
        if names := [adapter_name(index) for index in range(setup.num_adapters)]:
            flags += ["--enable-lora", "--max-loras", len(names), "--lora-modules"]
            flags += [f"{name}={self.model.parent / name}" for name in names]
        return flags

    def request_fields(self, setup: Setup, adapter: int | None) -> dict[str, Any]:
        return {"model": "base" if adapter is None else adapter_name(adapter)}


class Peer(Program):
    def flags(self, setup: Setup) -> list[object]:
        flags: list[object] = ["--model", self.model, "--threads", self.num_threads]
        flags += ["--parallel", setup.num_sequences]
        flags += ["--ctx-size", setup.num_sequences * setup.sequence_length]
        flags += ["--offline", "--cache-ram", 0, "--fit", "off", "--no-warmup"]
        # Mapped weights would stay resident beside their repacked copies.
        flags += ["--load-mode", "none", *setup.peer_flags]
        if not setup.prefix_caching:
            flags += ["--ctx-checkpoints", 0]  # or it splits prompts to save recurrent states
        for index in range(setup.num_adapters):
            flags += ["--lora", self.model.parent / f"{adapter_name(index)}.gguf"]
        return flags

    def request_fields(self, setup: Setup, adapter: int | None) -> dict[str, Any]:
        # A request that names no adapter gets all of them. One of scale 0 is not computed.
        scales = [{"id": i, "scale": float(i == adapter)} for i in range(setup.num_adapters)]
        return {"cache_prompt": setup.prefix_caching, "lora": scales}


@dataclass(frozen=True)
class Server:
    program: Program
    setup: Setup
    process: subprocess.Popen[bytes]
    port: int
    started: float

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=REPLY_TIMEOUT_SECONDS))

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
            if time.perf_counter() - self.started > START_TIMEOUT_SECONDS:
                raise BenchmarkError(f"the server was not ready in {START_TIMEOUT_SECONDS} s")
            time.sleep(0.01)

    def stream(self, body: dict[str, Any]) -> list[tuple[float, dict[str, Any]]]:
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

    def complete(self, prompt: str | list[int], length: int, adapter: int | None = None) -> Reply:
        """Generates `length` greedy tokens, and checks the server's counts against the request."""
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": length, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        events = self.stream(body | self.program.request_fields(self.setup, adapter))
        usage = (events[-1][1].get("usage") if events else None) or {}
        num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if (
            usage.get("completion_tokens") != length
            or (isinstance(prompt, list) and usage["prompt_tokens"] != len(prompt))
            or (num_cached and not self.setup.prefix_caching)
        ):
            raise BenchmarkError(f"a request for {length} tokens ended with {events[-1:]}")
        times = [at for at, event in events if event.get("choices")]
        return Reply(sent, times[0], times[-1], num_cached)

    def peak_memory_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def cpu_seconds(self) -> float:
        after_name = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, after_name[11:13])) / os.sysconf("SC_CLK_TCK")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serve(program: Program, setup: Setup) -> Iterator[Server]:
    port = free_port()
    words = [program.executable, *program.flags(setup), "--host", HOST, "--port", port]
    command = [*map(str, words), *program.extra_flags]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            server = Server(program, setup, process, port, started)
            server.wait_until_ready()
            yield server
        except (BenchmarkError, ConnectionError, http.client.HTTPException) as error:
            log.seek(0)
            tail = "".join(log.readlines()[-10:])
            raise BenchmarkError(f"{error}\n\n$ {' '.join(command)}\n{tail}") from error
        finally:
            process.kill()
            process.wait()
