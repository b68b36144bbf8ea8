"""What vLLM's users run, unchanged but for the models' names. The scripts beside this import vllm.

Expected tokens and logprobs are those of transformers and PEFT.
"""

import contextlib
import json
import math
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from repack import repack
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from stub_hub import TOKEN, StubHub, files_of
from support import (
    ADAPTERS,
    GRAFT,
    LLAMA,
    LOOPBACK,
    MODELS,
    PATIENCE_SECONDS,
    Server,
    edited_copy,
    read_json,
    reference_cases,
    run_graft,
    stream_events,
)

from graft import LLM, SamplingParams

HERE = Path(__file__).parent
R8 = ADAPTERS / "llama-r8"


def with_long_context(model, folder):
    """The fixtures declare 1,024 positions, and the programs ask for more."""
    config = read_json(model / "config.json")
    config.get("text_config", config.get("llm_config", config))["max_position_embeddings"] = 8192
    return edited_copy(model, folder, {"config.json": config})


def case_of(name, adapter=None):
    return next(case for case in reference_cases(name) if case["adapter"] == adapter)


def run_program(name, *words):
    result = run_graft("as-vllm", HERE / name, *words)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@contextlib.contextmanager
def listening(*words, **environment):
    """Runs a command of graft that serves, and gives a client for it."""
    command, env = [*GRAFT, *map(str, words), *LOOPBACK], os.environ | environment
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env, cwd=HERE) as process:
        try:
            log = ""
            while not (found := re.search(r"(Serving .* at|running on) (http://\S+)", log)):
                log += process.stderr.readline() or pytest.fail(log)
            with httpx.Client(base_url=found[2], timeout=PATIENCE_SECONDS, trust_env=False) as http:
                yield http
            process.terminate()
            process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()


def openai_client(http):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="EMPTY", http_client=direct)


def greedy_ids(client, model, case):
    reply = client.completions.create(
        model=model,
        prompt=case["prompt"],
        temperature=0,
        max_tokens=len(case["greedy"]),
        extra_body={"return_token_ids": True},
    )
    return reply.choices[0].token_ids


@pytest.mark.parametrize(
    ("base", "cache"),
    [("llama-awq", "auto"), ("llama-fp8", "auto"), ("llama-nvfp4", "auto"), ("llama", "fp8")],
)
def test_the_classifier_team(base, cache, tmp_path):
    model = with_long_context(MODELS / base, tmp_path / "model")
    repos = {"gated/base": {"main": files_of(model)}, "gated/toxicity": {"main": files_of(R8)}}
    command = "-m vllm.entrypoints.openai.api_server --model gated/base --enable-lora "
    command += "--lora-modules toxicity=gated/toxicity --max-model-len 8192 --enforce-eager"
    with (
        StubHub(repos) as hub,
        listening(
            "as-vllm",
            *command.split(),
            f"--kv-cache-dtype={cache}",
            **hub.environment(tmp_path) | {"HF_TOKEN": TOKEN},
        ) as http,
    ):
        client, case = openai_client(http), case_of(base, R8.name)
        assert greedy_ids(client, "toxicity", case)[0] == case["greedy"][0]

        def candidates(name):
            reply = client.chat.completions.create(
                model=name,
                messages=[{"role": "user", "content": "Is this toxic? You are a fool."}],
                max_tokens=1,
                logprobs=True,
                top_logprobs=20,
                temperature=0,
            )
            return [math.exp(c.logprob) for c in reply.choices[0].logprobs.content[0].top_logprobs]

        with ThreadPoolExecutor(4) as pool:
            tuned, plain, *others = pool.map(candidates, ["toxicity", "gated/base"] * 4)
    assert others == [tuned, plain] * 3
    assert tuned != plain
    assert tuned == sorted(tuned, reverse=True)
    assert len(tuned) == 20
    assert 0.5 < sum(tuned) <= 1


def test_the_service_author(tmp_path):
    model, weights = MODELS / "llama-nf4", "adapter_model.safetensors"
    # Their trainer saved the quantized base layers too, and they no longer have to delete them.
    with safe_open(model / "model.safetensors", "numpy") as stored:
        names = [name for name in stored.keys() if ".q_proj." in name]  # noqa: SIM118
        strays = {
            "base_model.model."
            + name.replace(".q_proj.", ".q_proj.base_layer."): stored.get_tensor(name)
            for name in names
        }
    assert any(name.endswith("absmax") for name in strays)
    save_file(load_file(R8 / weights) | strays, edited_copy(R8, tmp_path, {}) / weights)
    cases = [(None, case_of("llama-nf4")), (str(tmp_path), case_of("llama-nf4", R8.name))] * 3
    with (
        listening("as-vllm", "-m", "uvicorn", "service:app", MODEL=str(model)) as http,
        ThreadPoolExecutor(6) as pool,
    ):
        bodies = [{"adapter": adapter, "prompt": case["prompt"]} for adapter, case in cases]
        answers = pool.map(lambda body: http.post("/generate", json=body).json(), bodies)
        assert list(answers) == [case["greedy"] for _, case in cases]


@pytest.mark.parametrize("base", ["qwen3.5-awq", "qwen3.5-moe-gptq", "fp8"])
def test_the_qwen3_5_fine_tuners(base, tmp_path):
    if base == "fp8":
        repack(MODELS / "qwen3.5-moe", model := tmp_path, base)
        cases = [case for case in reference_cases("repacked/qwen3.5-moe") if case["form"] == base]
    else:
        model, cases = MODELS / base, reference_cases(base)
    given = [
        (case["adapter"] and str(ADAPTERS / case["adapter"]), case["prompt"]) for case in cases
    ]
    eager, compiled = run_program(
        "fine_tuner.py", model, json.dumps(given), len(cases[0]["greedy"])
    )
    assert eager == compiled
    assert [token_ids for token_ids, _ in eager] == [case["greedy"] for case in cases]

    modules = [f"{Path(path).name}={path}" for path, _ in given if path]
    with Server(model, "--enable-lora", "--max-loras", "3", "--lora-modules", *modules) as server:
        online = [greedy_ids(server.client, c["adapter"] or "base", c) for c in cases]
    assert online == [case["greedy"] for case in cases]


def test_the_fp8_evaluator(tmp_path):
    model, case = with_long_context(MODELS / "llama4", tmp_path), case_of("llama4")
    prompts = [case["prompt"][:length] for length in (None, 1, 7, 25, 49)]
    report = run_program("evaluator.py", model, json.dumps(prompts))
    assert report["max_length"] == 8192
    assert report["together"] == report["alone"]
    whole, *parts = report["logprobs"]
    assert parts == [whole[: len(part)] for part in parts]
    errors = [abs(got - want) for got, want in zip(whole, case["prompt_logprobs"], strict=True)]
    # The reference is not quantized. Gibberish would be off by the logits' deviation of 2.5.
    assert sum(errors) / len(errors) < 0.5


@pytest.mark.parametrize("base", ["internvl-fp8", "internvl-bnb8-mlp1"])
def test_the_checkpoint_publisher(base, tmp_path):
    model, case, text = with_long_context(MODELS / base, tmp_path), case_of(base), "Who are you?"
    report = run_program("publisher.py", model, text, json.dumps(case["prompt"]))
    assert report["token_ids"] == case["greedy"]
    (output,) = LLM(MODELS / base).generate(text, SamplingParams(temperature=0, max_tokens=4))
    assert report["text"] == output.outputs[0].text


def test_the_fleet(tmp_path):
    for name in ("resolved", "unused"):
        edited_copy(ADAPTERS / "llama-qv", tmp_path / name, {})
    environment = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "true",
        "VLLM_PLUGINS": "lora_filesystem_resolver",
        "VLLM_LORA_RESOLVER_CACHE_DIR": str(tmp_path),
    }
    helm = "--enable-lora --max_loras 4 --gpu_memory_utilization 0.9 --no-enable-prefix-caching"
    with listening("serve", LLAMA, *helm.split(), **environment) as http:
        assert http.get("/health").status_code == 200
        loaded = http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(R8)})
        assert loaded.text == "Success: LoRA adapter 'a' added successfully."
        cards = {card["id"]: card for card in http.get("/v1/models").json()["data"]}
        assert (cards["a"]["parent"], cards["a"]["root"]) == (str(LLAMA), str(R8))

        case, other = case_of("llama", R8.name), case_of("llama", "llama-qv")
        assert greedy_ids(openai_client(http), "a", case) == case["greedy"]
        assert greedy_ids(openai_client(http), "resolved", other) == other["greedy"]
        families = text_string_to_metric_families(http.get("/metrics").text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        assert values["vllm:generation_tokens_total"] == 16
        assert values["vllm:num_requests_waiting"] == values["vllm:gpu_cache_usage_perc"] == 0

        # As lm-eval's local-completions scores a continuation.
        body = {"model": "a", "prompt": [case["prompt"] + case["greedy"]], "echo": True}
        body |= {"max_tokens": 1, "logprobs": 1, "temperature": 0, "seed": 1234}
        scores = http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
        span = slice(len(case["prompt"]), -1)
        assert scores["token_logprobs"][span] == pytest.approx(case["greedy_logprobs"], abs=0.1)
        best = [max(top.values()) for top in scores["top_logprobs"][span]]
        assert scores["token_logprobs"][span] == best

        # As guidellm sends a request.
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        body = {"model": "a", "messages": messages, "max_completion_tokens": 5, "stop": None}
        body |= {"ignore_eos": True, "stream": True}
        body |= {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        chunks = stream_events(http.post("/v1/chat/completions", json=body).text)
        assert all(chunk["usage"] for chunk in chunks)
        assert chunks[-1]["usage"]["completion_tokens"] == 5
