"""What a trainer calls: the server's description, pauses, sleep and adapter versions."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import hypothesis
import hypothesis.configuration
import pytest
import schemathesis
from support import (
    ADAPTERS,
    ENDLESS,
    LLAMA,
    ROOT,
    Server,
    edited_copy,
    read_json,
    scrape,
    stream_events,
    wait_until,
    wait_until_idle,
)

hypothesis.configuration.set_hypothesis_home_dir(ROOT / ".cache/hypothesis")

R8, QV = ADAPTERS / "llama-r8", ADAPTERS / "llama-qv"
ROLLOUT = {"prompt": "a b c", "seed": 1, "max_tokens": 5, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def running():
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with mock.patch.dict(os.environ, switches):
        server = Server(LLAMA, "--enable-sleep-mode", "--max-num-seqs=2", "--max-cpu-loras=2")
    with server:
        yield server


@pytest.fixture
def dev(running):
    yield running
    post(running, "/pause")
    post(running, "/resume")
    wait_until_idle(running.engine)


@pytest.fixture
def pool(dev):
    threads = ThreadPoolExecutor(3)
    yield threads
    threads.shutdown(wait=False)


def post(server, path, **query):
    return server.http.post(path, params=query).raise_for_status().json()


def load(server, name, path):
    body = {"lora_name": name, "lora_path": str(path), "load_inplace": True}
    return server.http.post("/v1/load_lora_adapter", json=body)


def send(server, pool, path="/v1/completions", **body):
    """Returns once the engine has the request."""

    def num_open():
        stats = server.engine.stats()
        return stats.num_running + stats.num_waiting

    before = num_open()
    reply = pool.submit(server.http.post, path, json=body)
    wait_until(lambda: num_open() > before)
    return reply


def test_server_info_has_what_trl_reads_beside_the_flags(dev):
    info = dev.http.get("/server_info", params={"config_format": "json"}).json()
    config = info["vllm_config"]
    assert info == dev.http.get("/server_info").json()
    assert (config["model"], config["max_num_seqs"]) == (str(LLAMA), 2)
    assert config["lora_config"] == {"max_lora_rank": 512, "max_loras": 2, "max_cpu_loras": 2}
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert config["weight_transfer_config"] is None
    assert dev.http.get("/get_world_size").json() == {"world_size": 1}
    assert "lora_config" in dev.http.get("/server_info?config_format=text").json()["vllm_config"]


def test_a_kept_request_ends_with_the_version_that_it_began_with(dev, pool):
    body = ROLLOUT | {"model": "policy", "return_weight_versions": True}
    load(dev, "policy", R8).raise_for_status()
    first = dev.post("completions", **body)
    assert post(dev, "/pause", mode="keep", clear_cache="false") == {"status": "paused"}
    num_steps, kept = dev.engine.stats().num_steps, send(dev, pool, **body)
    load(dev, "policy", QV).raise_for_status()
    later = send(dev, pool, **body)
    assert dev.http.get("/is_paused").json() == {"is_paused": True}
    assert dev.http.get("/health").status_code == 200
    assert load(dev, "third", R8).status_code == 409
    assert dev.engine.stats().num_steps == num_steps

    assert post(dev, "/resume") == {"status": "resumed"}
    assert kept.result().json()["choices"] == first["choices"]
    version = dev.http.get("/v1/models/policy").json()["version"]
    assert version != first["adapter_version"] == kept.result().json()["adapter_version"]
    assert later.result().headers["x-adapter-version"] == version
    spans = later.result().json()["choices"][0]["weight_versions"]
    assert spans == [{"version": version, "start": 0, "end": 5}]


def test_every_chunk_of_a_stream_has_the_version(dev):
    load(dev, "policy", R8).raise_for_status()
    version = dev.http.get("/v1/models/policy").json()["version"]
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "ignore_eos": True}
    *chunks, last = dev.stream(
        "chat/completions", model="policy", return_weight_versions=True, **body
    )
    assert {chunk["adapter_version"] for chunk in [*chunks, last]} == {version}
    assert not any("weight_versions" in chunk["choices"][0] for chunk in chunks)
    assert last["choices"][0]["weight_versions"] == [{"version": version, "start": 0, "end": 3}]
    assert "adapter_version" not in dev.post("chat/completions", **body)


def test_a_version_depends_on_the_weights_and_their_scale_alone(dev, server, tmp_path):
    def version_of(folder):
        load(dev, "policy", folder).raise_for_status()
        return dev.post("completions", model="policy", **ROLLOUT)["adapter_version"]

    config = read_json(R8 / "adapter_config.json")
    in_another_server = server.post("completions", model="llama-r8", **ROLLOUT)["adapter_version"]
    assert version_of(shutil.copytree(R8, tmp_path / "copy")) == in_another_server
    reordered = config | {"target_modules": config["target_modules"][::-1]}
    for changed, is_same in [(reordered, True), (config | {"lora_alpha": 1}, False)]:
        folder = edited_copy(R8, tmp_path / str(is_same), {"adapter_config.json": changed})
        assert (version_of(folder) == in_another_server) == is_same


def test_the_default_pause_aborts_open_requests_and_refuses_new_ones(dev, pool):
    whole = send(dev, pool, **ENDLESS)
    post(dev, "/pause", mode="keep")
    streamed = send(dev, pool, **ROLLOUT, stream=True, echo=True, n=2)
    scored = send(dev, pool, "/generative_scoring", query="a", items=["b"], label_token_ids=[1])
    post(dev, "/pause")
    assert whole.result().json()["choices"][-1]["finish_reason"] == "abort"
    chunks = stream_events(streamed.result().text)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == ["abort", "abort"]
    for refusal in (scored.result(), dev.http.post("/v1/completions", json=ROLLOUT)):
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "pause" in refusal.json()["error"]["message"]
    assert dev.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
    wait_until_idle(dev.engine)


def test_a_waiting_pause_lets_open_requests_finish(dev, pool):
    post(dev, "/pause", mode="keep")
    reply = send(dev, pool, **ROLLOUT)
    assert post(dev, "/pause", mode="wait") == {"status": "paused"}
    assert reply.result().json()["choices"][0]["finish_reason"] == "length"


def test_a_resume_ends_a_pause_that_still_waits(dev, pool):
    send(dev, pool, **ENDLESS)
    pausing = pool.submit(post, dev, "/pause", mode="wait")
    wait_until(lambda: dev.http.post("/v1/completions", json=ROLLOUT).status_code == 503)
    post(dev, "/resume")
    assert pausing.result() == {"status": "resumed"}


@pytest.mark.parametrize(("clear_cache", "has_hits"), [(True, False), (False, True)])
def test_a_pause_clears_the_prefix_cache_unless_told_not_to(dev, clear_cache, has_hits):
    dev.complete(prompt="word " * 40, max_tokens=1)
    before = dev.engine.stats().num_prefix_hits
    post(dev, "/pause", clear_cache=clear_cache)
    post(dev, "/resume")
    dev.complete(prompt="word " * 40, max_tokens=1)
    assert (dev.engine.stats().num_prefix_hits > before) == has_hits


def test_requests_wait_through_a_sleep_until_all_is_woken(dev, pool):
    expected = dev.complete(**ROLLOUT)
    assert post(dev, "/sleep", level=2) == {"status": "sleeping", "level": 2, "freed": ["kv_cache"]}
    reply = send(dev, pool, **ROLLOUT)
    assert post(dev, "/wake_up", tags="weights") == {"status": "sleeping", "tags": ["weights"]}
    assert dev.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert scrape(dev)("vllm:engine_sleep_state", sleep_state="awake") == 0
    assert post(dev, "/wake_up", tags=["kv_cache", "scheduling"])["status"] == "awake"
    assert reply.result().json()["choices"][0] == expected
    assert scrape(dev)("vllm:engine_sleep_state", sleep_state="awake") == 1
    assert scrape(dev)("http_requests_total", handler="/wake_up", status="2xx") >= 2
    assert post(dev, "/sleep", level=0)["freed"] == []


@pytest.mark.parametrize("path", ["/pause?mode=x", "/sleep?level=3", "/wake_up?tags=x"])
def test_a_bad_parameter_is_named_and_changes_nothing(dev, path):
    refusal = dev.http.post(path)
    assert refusal.status_code == 400
    assert f"?{refusal.json()['error']['param']}=" in path
    assert dev.http.get("/is_paused").json() == {"is_paused": False}


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", ["/pause", "/sleep", "/wake_up", "/server_info"])
def test_no_query_from_schemathesis_gets_a_server_error(dev, path, mode):
    """Unlike test_openapi.py's server, this one may be left paused."""
    schema = schemathesis.openapi.from_dict(dev.http.get("/openapi.json").json())
    (operation,) = schema[path].values()

    @hypothesis.settings(
        max_examples=int(os.environ.get("GRAFT_FUZZ_EXAMPLES", "4")),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def run(case):
        response = dev.http.request(case.method, path, params=case.query)
        assert response.status_code in (200, 400), response.text

    run()


@pytest.mark.parametrize("path", ["/init_weight_transfer_engine", "/update_weights"])
def test_an_update_of_whole_weights_is_refused_by_name(dev, path):
    message = dev.http.post(path, json={}).json()["error"]["message"]
    assert path in message
    assert "Train a LoRA" in message


@pytest.mark.parametrize("path", ["/pause", "/resume", "/sleep", "/wake_up"])
def test_pauses_need_the_switch(server, path):
    assert "VLLM_SERVER_DEV_MODE=1" in server.http.post(path).json()["error"]["message"]
