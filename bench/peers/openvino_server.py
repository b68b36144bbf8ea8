"""Serves enough of /v1/completions from OpenVINO GenAI for the benchmark. It needs no graft.

OpenVINO applies one set of adapters to a whole batch, and changes it only between calls of
generate(). So the waiting requests of each adapter take their turn together.
"""

import argparse
import json
import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

# Requests that were sent together reach an idle server within this time of each other.
GATHER_SECONDS = 0.05

Json = dict[str, Any]


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    model: str
    events: queue.SimpleQueue[Json | None] = field(default_factory=queue.SimpleQueue)


class FirstToken(genai.StreamerBase):  # type: ignore[misc]
    """Marks the time of the first token. OpenVINO streams only a batch of one."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request: Request | None = request

    def write(self, _: int | Sequence[int]) -> genai.StreamingStatus:
        if self.request:
            self.request.events.put({"choices": [{"index": 0, "text": ""}]})
            self.request = None
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Engine:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.max_num_seqs: int = arguments.max_num_seqs
        self.arrivals: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.adapters = {
            folder.name: genai.Adapter(folder / "adapter_model.safetensors")
            for folder in arguments.adapters
        }
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_seqs = arguments.max_num_seqs
        scheduler.enable_prefix_caching = arguments.enable_prefix_caching
        properties: Json = {"INFERENCE_NUM_THREADS": arguments.num_threads}
        if self.adapters:
            properties["adapters"] = genai.AdapterConfig(list(self.adapters.values()))
        self.pipeline = genai.ContinuousBatchingPipeline(
            arguments.model, scheduler, "CPU", properties
        )
        self.tokenizer = self.pipeline.get_tokenizer()

    def submit(self, body: Json) -> Request:
        prompt = body["prompt"]
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt).input_ids.data[0].tolist()
        if body["model"] not in ("base", *self.adapters):
            raise ValueError("the model is neither base nor one of --adapters")
        if body.get("logprobs"):
            raise ValueError("OpenVINO gives only the chosen token's logprob")
        request = Request(prompt, body["max_tokens"], body["model"])
        self.arrivals.put(request)
        return request

    def config(self, request: Request) -> genai.GenerationConfig:
        config = genai.GenerationConfig(max_new_tokens=request.max_tokens, ignore_eos=True)
        config.adapters = genai.AdapterConfig()
        if request.model in self.adapters:
            # bench.models.make's adapters have a lora_alpha equal to their rank.
            config.adapters = genai.AdapterConfig(self.adapters[request.model], 1.0)
        return config

    def generate(self, batch: list[Request]) -> None:
        prompts = [openvino.Tensor(np.array([request.prompt], np.int64)) for request in batch]
        streamer = FirstToken(batch[0]) if len(batch) == 1 else None
        results = self.pipeline.generate(prompts, list(map(self.config, batch)), streamer)
        for request, result in zip(batch, results, strict=True):
            tokens = result.m_generation_ids[0]
            usage = {"prompt_tokens": len(request.prompt), "completion_tokens": len(tokens)}
            request.events.put({"choices": [{"index": 0, "text": self.tokenizer.decode(tokens)}]})
            request.events.put({"choices": [], "usage": usage})
            request.events.put(None)

    def gather(self) -> list[Request]:
        requests = [self.arrivals.get()]
        while len(requests) < self.max_num_seqs:
            try:
                requests.append(self.arrivals.get(timeout=GATHER_SECONDS))
            except queue.Empty:
                break
        return requests

    def run(self) -> None:
        while requests := self.gather():
            for model in dict.fromkeys(request.model for request in requests):
                self.generate([request for request in requests if request.model == model])


class Server(ThreadingHTTPServer):
    request_queue_size = 1024
    engine: Engine


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        self.send_response(HTTPStatus.OK if self.path == "/health" else HTTPStatus.NOT_FOUND)
        self.end_headers()

    def do_POST(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = self.server.engine.submit(body)
        except (KeyError, ValueError) as error:
            return self.send_error(HTTPStatus.BAD_REQUEST, explain=repr(error))
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in iter(request.events.get, None):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="the folder that optimum-cli wrote")
    add("--port", type=int, required=True, help="on 127.0.0.1")
    add("--num-threads", type=int, required=True)
    add("--max-num-seqs", type=int, required=True)
    add("--enable-prefix-caching", action="store_true")
    add("--adapters", type=Path, nargs="*", default=[], help="each is served by its folder's name")
    arguments = parser.parse_args()
    engine = Engine(arguments)
    server = Server(("127.0.0.1", arguments.port), Handler)
    server.engine = engine
    threading.Thread(target=server.serve_forever, daemon=True).start()
    engine.run()  # on the main thread, so that its failure ends the process


if __name__ == "__main__":
    main()
