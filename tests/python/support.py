"""Paths, servers and small helpers that the tests share."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from graft import LoRARequest, SamplingParams
from graft.args.engine import EngineArgs
from graft.commands.main import parse_args
from graft.runtime.loading import load_model
from graft.server.args import ServerArgs
from graft.server.http_server import HttpServer
from graft.server.run import add_adapters

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
MODELS = FIXTURES / "models"
ADAPTERS = FIXTURES / "adapters"
TOKENIZERS = FIXTURES / "tokenizers"
LLAMA = MODELS / "llama"
GRAFT = [sys.executable, "-m", "graft"]
LOOPBACK = ["--host", "127.0.0.1", "--port", "0"]
QUIET = ["--disable-uvicorn-access-log", "--disable-log-stats"]
# Only a bound on how long a broken build takes to fail.
PATIENCE_SECONDS = 60
# Half a million tokens, one sequence at a time: far more than any test waits for.
ENDLESS = {"prompt": "a", "n": 500, "max_tokens": 1000, "ignore_eos": True}
# On a server with BY_PRIORITY, it keeps every later request waiting.
BLOCKING = ENDLESS | {"priority": -1}
BY_PRIORITY = ["--scheduling-policy", "priority"]
# No client may report usage, or download prices, tokenizers or news.
OFFLINE_CLIENTS = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "NO_PROXY": "127.0.0.1",
}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_files(folder, files):
    """Each value is text, bytes, something to write as JSON, or None to remove the file."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def edited_copy(source, folder, files):
    return write_files(Path(shutil.copytree(source, folder, dirs_exist_ok=True)), files)


def tokenizer_folder(case, folder):
    """Lays out a case of tests/fixtures/tokenizers."""
    copied = {name: (TOKENIZERS / source).read_bytes() for name, source in case["copy"].items()}
    return write_files(folder, copied | case["write"])


def published_template(name):
    """A published model's chat template, from the copies in TRL, which `./run test` installs."""
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return Path(path).read_text(encoding="utf-8")


def reference_cases(name):
    return read_json(FIXTURES / "expected" / f"{name}.json")["cases"]


def answer_with(llm, adapter=None):
    """Tokens and logprobs after a prompt that is longer than the fixtures' windows."""
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, ignore_eos=True)
    lora = adapter and LoRARequest(adapter.name, 1, adapter)
    prompt = {"prompt_token_ids": list(range(40, 110))}
    return llm.generate(prompt, params, lora_request=lora, use_tqdm=False)[0].outputs


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def wait_until_idle(engine):
    def is_idle():
        stats = engine.stats()
        return stats.num_running == stats.num_waiting == stats.num_used_blocks == 0

    wait_until(is_idle)


class Server:
    """The real server on a thread of this process, where tests can see its engine."""

    def __init__(self, model, *flags):
        args = parse_args(["serve", str(model), "--served-model-name", "base", *flags])
        self.model = load_model(EngineArgs.from_cli_args(args))
        self.engine = self.model.engine
        server_args = ServerArgs.from_cli_args(args)
        add_adapters(self.model, server_args)
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.address = listener.getsockname()
        self.url = url = f"http://127.0.0.1:{self.address[1]}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self._server = HttpServer(self.model, server_args)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self._server.should_exit = True
        self._thread.join(PATIENCE_SECONDS)

    def post(self, route, **body):
        response = self.http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, **body):
        """The first choice."""
        return self.post("completions", **body)["choices"][0]

    def stream(self, route, **body):
        response = self.http.post(f"/v1/{route}", json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return stream_events(response.text)


def scrape(server):
    """Gives a function that sums the series of a name which have the given labels."""
    text = server.http.get("/metrics").text
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]

    def total(name, **labels):
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(found) if found else None

    total.samples = samples
    return total


def stream_events(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def open_request(address, **body):
    """Sends a completion request and returns its socket, unread."""
    payload = json.dumps(body).encode()
    connection = socket.create_connection(address, PATIENCE_SECONDS)
    head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
    return connection


def run_graft(*words, **environment):
    return subprocess.run(
        [*GRAFT, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        env=os.environ | environment,
    )


@contextlib.contextmanager
def serve_process(model, *flags, **environment):
    """Runs `graft serve`, and gives its process, its URL and its log up to that point."""
    with server_process([*GRAFT, "serve", model, *LOOPBACK, *QUIET, *flags], environment) as parts:
        yield parts


@contextlib.contextmanager
def server_process(command, environment):
    env = os.environ | environment
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            while not (match := re.search(r"Serving .* at (\S+)\n", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield process, match[1], log
        finally:
            process.kill()
