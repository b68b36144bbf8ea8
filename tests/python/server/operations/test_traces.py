"""Spans reach a collector that the tests start on loopback."""

import asyncio
import http.server
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from support import (
    ADAPTERS,
    ENDLESS,
    FIXTURES,
    LLAMA,
    PATIENCE_SECONDS,
    Server,
    open_request,
    serve_process,
    wait_until,
)

from graft import LLM, AsyncLLM, EngineArgs, LoRARequest, OptionError, SamplingParams

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "a=b"}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2, "use_beam_search": True, "n": 2},
    "/v1/chat/completions": CHAT | {"stream": True},
    "/v1/messages": CHAT | {"model": "r8"},
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
    "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
    "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [1, 2]},
    "/classify": {"input": "a", "model": "head"},
}


def plain(attributes):
    def value_of(wrapped):
        value = getattr(wrapped, wrapped.WhichOneof("value"))
        return list(map(value_of, value.values)) if wrapped.HasField("array_value") else value

    return {one.key: value_of(one.value) for one in attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = {}  # by request id
        self.resource = {}

    def Export(self, request, _context=None):
        for batch in request.resource_spans:
            self.resource = plain(batch.resource.attributes)
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                self.spans[plain(span.attributes)["gen_ai.request.id"]] = span
        return trace_service_pb2.ExportTraceServiceResponse()

    def span(self, request_id):
        wait_until(lambda: request_id in self.spans)
        return self.spans[request_id]


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        patch.setenv("no_proxy", "127.0.0.1")
        yield collector
    server.stop(None).wait()


@pytest.fixture(scope="module")
def traced(collector):
    modules = [f"r8={ADAPTERS / 'llama-r8'}", f"head={FIXTURES / 'peft/classifier'}"]
    flags = ["--otlp-traces-endpoint", collector.url, "--lora-modules", *modules]
    with Server(LLAMA, *flags) as server:
        yield server


def test_a_span_has_vllms_attributes_and_the_adapter(traced, collector):
    fields = {"max_tokens": 5, "n": 2, "temperature": 0.5, "top_p": 0.9, "ignore_eos": True}
    traced.post("completions", model="r8", prompt=[1, 2, 3], request_id="one", **fields)
    span = collector.span("one")
    assert (span.name, span.kind, span.parent_span_id) == (
        "llm_request",
        span.SPAN_KIND_SERVER,
        b"",
    )
    assert collector.resource["service.name"] == "graft"
    found = plain(span.attributes)
    seconds = {k.rpartition(".")[2]: found.pop(k) for k in list(found) if ".latency." in k}
    assert found == {
        "gen_ai.request.id": "one",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.n": 2,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.9,
        "gen_ai.response.finish_reasons": ["length", "length"],
        "gen_ai.response.model": "r8",
        "gen_ai.usage.completion_tokens": 10,
        "gen_ai.usage.prompt_tokens": 3,
        "graft.adapter": "r8",
    }
    phases = seconds["time_in_model_prefill"] + seconds["time_in_model_decode"]
    assert phases == pytest.approx(seconds["time_in_model_inference"])
    assert 0 <= seconds["time_in_queue"] < seconds["time_to_first_token"] <= seconds["e2e"]
    assert seconds["e2e"] <= (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 + 1e-3


@pytest.mark.parametrize("path", BODIES)
def test_each_routes_span_is_a_child_of_the_callers(traced, collector, path):
    headers = PARENT | {"X-Request-Id": path}
    traced.http.post(path, json=BODIES[path], headers=headers).raise_for_status()
    span = collector.span(path)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert span.trace_state == "a=b"
    assert plain(span.attributes).get("graft.adapter") == BODIES[path].get("model")


def test_a_malformed_parent_is_ignored_and_an_unsampled_one_obeyed(traced, collector):
    for name, parent in {"off": PARENT["traceparent"][:-1] + "0", "bad": "00-x"}.items():
        headers = {"traceparent": parent, "X-Request-Id": name}
        traced.http.post("/v1/chat/completions", json=CHAT, headers=headers).raise_for_status()
    assert collector.span("bad").parent_span_id == b""
    assert "off" not in collector.spans


def test_an_abandoned_or_failed_request_has_a_span(traced, collector):
    with open_request(traced.address, **ENDLESS, request_id="left"):
        wait_until(lambda: traced.engine.stats().num_running)
    assert "abort" in plain(collector.span("left").attributes)["gen_ai.response.finish_reasons"]
    (token,) = traced.model.tokenizer.encode("a", False)
    body = {"prompt": "a", "allowed_token_ids": [token], "bad_words": ["a"], "request_id": "stuck"}
    assert traced.http.post("/v1/completions", json=body).status_code == 400
    status = collector.span("stuck").status
    assert status.code == status.STATUS_CODE_ERROR


def test_the_python_calls_have_spans(collector):
    lora, params = LoRARequest("mine", 1, ADAPTERS / "llama-qv"), SamplingParams(max_tokens=2)
    llm = LLM(LLAMA, otlp_traces_endpoint=collector.url)
    (output,) = llm.generate("a", params, lora_request=lora, use_tqdm=False)
    llm.llm_engine.add_request("stepped", "a", params, lora_request=lora, trace_headers=PARENT)
    while llm.llm_engine.step():
        pass

    async def generate():
        engine = AsyncLLM(EngineArgs(LLAMA, otlp_traces_endpoint=collector.url))
        async for _ in engine.generate("a", params, "awaited", lora, trace_headers=PARENT):
            pass
        engine.shutdown()

    asyncio.run(generate())
    spans = list(map(collector.span, (output.request_id, "stepped", "awaited")))
    assert [plain(span.attributes)["graft.adapter"] for span in spans] == ["mine"] * 3
    assert [span.parent_span_id.hex() for span in spans] == ["", PARENT_ID, PARENT_ID]


def test_spans_go_over_http_and_the_last_ones_leave_at_shutdown():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    variables = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "no_proxy": "127.0.0.1"}
    variables |= {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "mine"}
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        flag = f"--otlp-traces-endpoint=http://127.0.0.1:{receiver.server_port}/v1/traces"
        with serve_process(LLAMA, flag, **variables) as (process, url, _):
            body = CHAT | {"request_id": "last"}
            httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False).raise_for_status()
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE_SECONDS) == 0
    assert (list(collector.spans), collector.resource["service.name"]) == (["last"], "mine")


def test_an_unknown_protocol_is_refused(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(OptionError, match="OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or"):
        LLM(LLAMA, otlp_traces_endpoint=f"{collector.url}/")


def test_without_the_extra_the_flag_only_warns(collector):
    program = f"""
import sys
sys.modules["opentelemetry"] = None
import graft, graft.server.http_server
graft.LLM({str(LLAMA)!r}, otlp_traces_endpoint={collector.url!r}).generate("a", use_tqdm=False)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("pip install opentelemetry-sdk") == 1
