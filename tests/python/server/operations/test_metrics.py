import logging

import pytest
from support import (
    ADAPTERS,
    BLOCKING,
    BY_PRIORITY,
    ENDLESS,
    LLAMA,
    Server,
    open_request,
    scrape,
    wait_until,
)

from graft.server import metrics
from graft.server.operations import stats_log

ODD_NAME = 'a"b\\c\nd'


@pytest.fixture
def fresh():
    modules = [f"{name}={ADAPTERS / 'llama-r8'}" for name in ("x", "y", ODD_NAME)]
    flags = ["--max-num-seqs", "2", "--enable-log-requests", "--enable-prompt-tokens-details"]
    with Server(LLAMA, *flags, *BY_PRIORITY, "--lora-modules", *modules) as server:
        yield server


def test_the_counts_are_those_of_the_replies(fresh):
    body = {"prompt": list(range(100)), "max_tokens": 5, "ignore_eos": True}
    usages = [
        fresh.post("completions", **body, **fields)["usage"]
        for fields in [{}, {}, {"model": "x", "n": 3}, {"model": ODD_NAME}]
    ]
    assert fresh.http.post("/v1/completions", json=body | {"model": "nobody"}).status_code == 404
    total = scrape(fresh)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert 0 < cached <= total("vllm:prefix_cache_hits_total")
    wanted = {
        "prompt_tokens_total": 400,
        "prompt_tokens_cached_total": cached,
        "generation_tokens_total": 30,
        "request_success_total": 6,
        "num_preemptions_total": 0,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "gpu_cache_usage_perc": 0,
        "prefix_cache_queries_total": 600,
        "gpu_prefix_cache_queries_total": 600,
        "gpu_prefix_cache_hits_total": total("vllm:prefix_cache_hits_total"),
        "time_to_first_token_seconds_count": 6,
        "request_time_per_output_token_seconds_count": 6,
        "e2e_request_latency_seconds_count": 6,
        "request_prompt_tokens_sum": 600,
        "request_generation_tokens_sum": 30,
        "request_max_num_generation_tokens_sum": 20,
        "request_params_n_sum": 6,
        "request_params_max_tokens_sum": 30,
        "iteration_tokens_total_count": fresh.engine.stats().num_steps,
    }
    assert {name: total(f"vllm:{name}", model_name="base", engine="0") for name in wanted} == wanted
    assert total("vllm:request_success_total", finished_reason="length") == 6
    assert total("vllm:inter_token_latency_seconds_count") <= 24

    phases = ("queue", "prefill", "decode", "inference")
    queue, prefill, decode, inference = (
        total(f"vllm:request_{p}_time_seconds_sum") for p in phases
    )
    assert min(queue, prefill, decode) >= 0
    assert prefill + decode == pytest.approx(inference)
    assert queue + inference <= total("vllm:e2e_request_latency_seconds_sum")

    names = ("requests_total", "prompt_tokens_total", "generation_tokens_total")
    names += ("time_to_first_token_seconds_count", "e2e_request_latency_seconds_count")
    for adapter, values in {
        "": [2, 200, 10, 2, 2],
        "x": [3, 100, 15, 3, 3],
        ODD_NAME: [1, 100, 5, 1, 1],
        "nobody": [None] * 5,
    }.items():
        assert [total(f"graft:adapter_{name}", adapter=adapter) for name in names] == values
    assert total("http_requests_total", handler="/v1/completions", status="4xx") == 1


def test_busy_adapters_are_named_and_a_hang_up_is_an_abort(fresh):
    def shows(running, waiting):
        labels = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
        return scrape(fresh)("vllm:lora_requests_info", max_lora="2", **labels)

    with open_request(fresh.address, **BLOCKING, model="x"):
        wait_until(lambda: shows("x", ""))
        with open_request(fresh.address, **ENDLESS, model="y"):
            wait_until(lambda: scrape(fresh)("vllm:num_requests_waiting") > 500)
            assert shows("x", "y")
            assert 0 <= scrape(fresh)("vllm:kv_cache_usage_perc") <= 1
    wait_until(lambda: shows("", ""))
    ended = "graft:adapter_requests_total"
    wait_until(lambda: scrape(fresh)(ended, adapter="y", finished_reason="abort") == 500)


def test_no_request_can_add_series_without_end(fresh, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_ADAPTERS", 2)
    for name in ("x", "y", "x", "base"):
        fresh.complete(model=name, prompt="a", max_tokens=1)
        assert fresh.http.get(f"/{name}").status_code == 404
    samples = scrape(fresh).samples
    assert {one.labels["adapter"] for one in samples if "adapter" in one.labels} == {"x", ""}
    handlers = {one.labels["handler"] for one in samples if "handler" in one.labels}
    assert handlers == {"/v1/completions", "none"}


def test_requests_are_logged_on_one_line_each_without_their_text(fresh, caplog):
    caplog.set_level(logging.INFO, "graft")
    fresh.complete(model=ODD_NAME, prompt="private", request_id="1\n2", ignore_eos=True)
    wait_until(lambda: len(caplog.messages) == 2)
    start, end = caplog.messages
    assert start.startswith(f"Request '1\\n2': model {ODD_NAME!r}")
    assert "ended with length" in end
    assert end.endswith("output tokens 16")
    assert "private" not in caplog.text


def test_throughput_is_logged_while_there_is_work(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "graft")
    monkeypatch.setattr(stats_log, "INTERVAL_SECONDS", 0.01)
    with Server(LLAMA, "--max-num-seqs", "2") as server, open_request(server.address, **ENDLESS):
        wait_until(lambda: "generated; 2 running" in caplog.text)
