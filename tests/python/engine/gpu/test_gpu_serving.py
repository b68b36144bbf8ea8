"""The server and the commands on a GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from simulator import has_line, needs_simulator, run_script, simulated, start
from support import (
    ADAPTERS,
    FIXTURES,
    LLAMA,
    MODELS,
    PATIENCE_SECONDS,
    Server,
    run_graft,
    serve_process,
)

pytestmark = needs_simulator

AWQ = MODELS / "llama-awq"
# The largest error of a logprob where the cache has 16 bits, as on the CPU's fast path.
TOLERANCE = 0.1


def serve(model, *flags, **variables):
    flags = ["--served-model-name", "base", *flags]
    return serve_process(model, *flags, **simulated(GRAFT_DEVICE="cuda", **variables))


def client(url):
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False)


def complete(http, **body):
    return http.post("/v1/completions", json={"prompt": [5, 6], "temperature": 0} | body)


def test_an_awq_model_with_two_adapters_answers_as_the_cpus_reference_does(monkeypatch):
    adapters = ["llama-r8", "llama-qv"]
    flags = ["--lora-rebase=off", "--lora-modules", *(f"{a}={ADAPTERS / a}" for a in adapters)]

    def answer(http, name):
        reply = complete(http, model=name, prompt=list(range(5, 25)), max_tokens=4, logprobs=0)
        return reply.json()["choices"][0]["logprobs"]

    monkeypatch.setenv("GRAFT_DEVICE", "cpu")
    names = ["base", *adapters]
    with Server(AWQ, "--dtype=float32", *flags) as reference:
        expected = [answer(reference.http, name) for name in names]
    with serve(AWQ, *flags) as (_, url, log), client(url) as http, ThreadPoolExecutor() as pool:
        assert "cuda_sm90_wgmma" in log
        together = list(pool.map(lambda name: answer(http, name), names))
        assert together == [answer(http, name) for name in names]
    for found, wanted in zip(together, expected, strict=True):
        assert found["tokens"] == wanted["tokens"]
        assert found["token_logprobs"] == pytest.approx(wanted["token_logprobs"], abs=TOLERANCE)


def test_a_fault_ends_the_engine_with_its_message_and_fails_the_health_check():
    counters = start(enforce_eager=True)["counters"]
    at_start = counters["launches"] + counters["graph_kernels"]  # the self-test replays graphs
    with (
        serve(LLAMA, "--enforce-eager", GRAFT_SIM_FAIL_LAUNCH=at_start + 200) as (_, url, _),
        client(url) as http,
    ):
        assert complete(http, max_tokens=1).status_code == http.get("/health").status_code == 200
        failed = complete(http, max_tokens=900, ignore_eos=True)
        assert failed.status_code >= 500
        for reply in (failed, http.get("/health"), complete(http)):
            assert "The GPU failed" in reply.text
        assert http.get("/health").status_code == complete(http).status_code == 503


def test_an_adapter_that_finds_no_memory_is_refused_and_the_server_lives_on():
    at_start = start()["counters"]["allocations"]
    variables = {"GRAFT_SIM_FAIL_ALLOCATION": at_start + 3, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}
    adapter = {"lora_name": "a", "lora_path": str(ADAPTERS / "llama-r8")}
    with serve(LLAMA, **variables) as (_, url, _), client(url) as http:
        refused = http.post("/v1/load_lora_adapter", json=adapter)
        assert refused.status_code == 400  # as for every adapter that does not load
        assert has_line([refused.text], "no room for this adapter", "free", "--lora-memory-bytes")
        assert http.post("/v1/load_lora_adapter", json=adapter).status_code == 200
        assert complete(http, model="a", max_tokens=1).status_code == 200


def test_check_holds_the_gpu_against_the_cpus_reference():
    flags = ["--max-model-len=64", "--lora-modules", f"a={ADAPTERS / 'llama-r8'}", "--json"]
    report = json.loads(run_graft("check", LLAMA, *flags, **simulated(GRAFT_DEVICE="cuda")).stdout)
    fast = report["fast_path"]
    assert (fast["instruction_set"], fast["first_departure"]) == ("cuda_sm90_wgmma", None)
    assert 0 < max(fast["errors"].values()) < 0.01  # FP16 operands err by about 0.001
    assert "H100" in report["checkpoint"]["memory"]["gpu"]
    assert "device" in [finding["code"] for finding in report["findings"]]


def test_bench_gives_the_gpus_limits_and_none_of_the_cpus():
    flags = ["--max-model-len=32", "--workloads=decode", "--rounds=1", "--no-enable-lora", "--json"]
    done = run_graft("bench", AWQ, *flags, **simulated())
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    limits = report["limits"]
    assert report["gpu"] == limits["gpu_name"] == "NVIDIA H100 (simulated)"
    assert limits["int4"] == limits["int8"] == limits["float32"] == 0
    assert min(limits["read_bytes"], limits["gpu_multiply_adds"]) > 0
    assert report["summary"]["decode"]["share"] > 0


def test_compare_frees_the_gpu_between_its_sides(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a b\n")
    # Each side takes over half of the card.
    side = "--kv-cache-memory-bytes=100M"
    flags = ["--prompts", prompts, "--max-tokens=1", f"--flags-a={side}", f"--flags-b={side}"]
    variables = simulated(GRAFT_DEVICE="cuda", GRAFT_SIM_MEMORY_MB=300)
    done = run_graft("compare", LLAMA, LLAMA, *flags, "--json", **variables)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert has_line([result["a"]], "H100")
    assert result["prompts"][0]["kl"] == 0


def test_rebase_needs_no_gpu(tmp_path):
    variables = simulated(GRAFT_DEVICE="cuda", GRAFT_SIM_CARD="t4")
    done = run_graft("rebase", LLAMA, ADAPTERS / "llama-r8", "-o", tmp_path / "out", **variables)
    assert (done.returncode, done.stderr) == (0, "")


_DRAFT = """
import json, sys
from graft import LLM, SamplingParams

def run(config):
    limits = {"max_model_len": 64, "max_num_seqs": 2}
    llm = LLM(sys.argv[1], speculative_config=config, device="cuda", **limits)
    params = SamplingParams(n=2, seed=1, max_tokens=8, allowed_token_ids=[6, 12], logprobs=0)
    [result] = llm.generate({"prompt_token_ids": list(range(5, 25))}, params, use_tqdm=False)
    answers = [(list(each.token_ids), each.cumulative_logprob) for each in result.outputs]
    return answers, llm._model.engine.stats().num_accepted_tokens_per_position

print(json.dumps([run(None), run(json.loads(sys.argv[2]))]))
"""


@pytest.mark.parametrize(
    ("model", "method", "draft"),
    [
        ("models/llama-odd", "draft_model", "models/llama-mha"),
        ("models/qwen3.5-text", "mtp", "drafts/mtp-qwen3.5-text"),
        ("drafts/llama-deep", "eagle3", "drafts/eagle3-safeailab"),
    ],
)
def test_drafts_change_no_answer(model, method, draft):
    config = {"method": method, "model": str(FIXTURES / draft)}
    config |= {"num_speculative_tokens": 2, "adaptive": False}
    (plain, _), (drafted, accepted) = run_script(_DRAFT, FIXTURES / model, json.dumps(config))
    assert drafted == plain
    assert accepted[0] > 0
