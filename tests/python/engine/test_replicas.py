"""Data parallelism, with real MPI jobs. Every answer must have the bits of one engine's."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from jobs import ONLY_THIS_MACHINE, is_gone, processes_under, question_about
from support import (
    ADAPTERS,
    FIXTURES,
    LLAMA,
    MODELS,
    PATIENCE_SECONDS,
    Server,
    scrape,
    serve_process,
    wait_until,
    wait_until_idle,
)

from graft import LLM, LoRAMix, LoRARequest, SamplingParams
from graft.args.engine import EngineArgs
from graft.errors import InvalidRequestError
from graft.runtime.mask_feeder import MaskFeeder

PROMPTS = [{"prompt_token_ids": [(7 * i + k) % 250 for i in range(40)]} for k in range(6)]


@pytest.fixture(autouse=True)
def on_this_machine(monkeypatch):
    for name, value in ONLY_THIS_MACHINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def hosts(tmp_path):
    """A host file with room for the replicas, however few cores there are."""
    (tmp_path / "hosts").write_text("localhost slots=4\n")
    return str(tmp_path / "hosts")


@pytest.fixture
def two_hosts(tmp_path, monkeypatch):
    """Open MPI takes the second for another machine, and enters it by a stand-in for ssh."""
    (tmp_path / "hosts").write_text("localhost\n127.0.0.2\n")
    (tmp_path / "enter").write_text('#!/bin/sh\nshift\nexec sh -c "$*"\n')
    (tmp_path / "enter").chmod(0o755)
    monkeypatch.setenv("OMPI_MCA_plm_rsh_agent", str(tmp_path / "enter"))
    monkeypatch.setenv("OMPI_MCA_btl", "self,tcp")
    for layer in ("btl", "oob"):
        monkeypatch.setenv(f"OMPI_MCA_{layer}_tcp_if_include", "lo")
    return str(tmp_path / "hosts")


def bits(outputs):
    return [
        (one.prompt_logprobs, [(choice.token_ids, choice.logprobs) for choice in one.outputs])
        for one in outputs
    ]


def new_ranks(before, parent=None):
    found = processes_under(parent or os.getpid())
    return sorted(pid for pid in found.keys() - before if found[pid] == "graft-rank")


def seat_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[-2]


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_replicas_on_two_hosts_give_one_engines_bits_also_without_seeds(num_ranks, two_hosts):
    one, two = (LoRARequest(n, 1, ADAPTERS / n) for n in ("qwen3.5-all", "qwen3.5-dora-norms"))
    loras = [None, one, two, LoRAMix([(one, 0.5)]), None, one]
    params = SamplingParams(n=2, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=0)

    def session(**options):
        llm = LLM(MODELS / "qwen3.5", num_threads=1, max_model_len=256, **options)
        outputs = llm.generate(PROMPTS, params, lora_request=loras, use_tqdm=False)
        llm.sleep()
        llm.wake_up()
        with pytest.raises(InvalidRequestError):
            llm.generate(PROMPTS, SamplingParams(allowed_token_ids=[10**6]), use_tqdm=False)
        outputs += llm.chat([question_about("tiny.png")] * 2, params, use_tqdm=False)
        wait_until_idle(llm._model.engine)
        return bits(outputs), llm._model.engine.stats().num_generated_tokens, llm.get_world_size()

    *alone, _ = session()
    *shared, world_size = session(
        data_parallel_size=2, tensor_parallel_size=num_ranks, hostfile=two_hosts
    )
    assert world_size == 2 * num_ranks
    assert shared == alone
    assert shared[0][-1] != shared[0][-2]


def test_an_encoders_inputs_are_shared_out_and_keep_their_bits(hosts):
    encoders = FIXTURES / "encoders"
    lora = LoRARequest("a", 1, encoders / "adapters/bert-embed")
    prompts = [{"prompt_token_ids": list(range(5, 10 + k))} for k in range(6)]

    def session(**options):
        llm = LLM(encoders / "models/bert", tokenizer=LLAMA, num_threads=1, **options)
        common = {"lora_request": [None, lora] * 3, "use_tqdm": False}
        return llm.get_world_size(), [
            output.outputs.data.tolist()
            for task in ("embed", "token_embed")
            for output in llm.encode(prompts, pooling_task=task, **common)
        ]

    assert session(data_parallel_size=2, hostfile=hosts) == (2, session()[1])


def test_swaps_reach_both_replicas_and_a_prefix_draws_its_requests(hosts, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    before = set(processes_under(os.getpid()))
    flags = ["-dp", "2", "--hostfile", hosts, "--enable-prompt-tokens-details"]
    with Server(LLAMA, *flags) as server:
        first, second = (os.sched_getaffinity(pid) for pid in new_ranks(before))
        assert not first & second or len(os.sched_getaffinity(0)) == 1

        def complete(prompt, replica=""):
            """Gives the answer, and the number of cached tokens."""
            body = {"model": "a", "prompt": prompt["prompt_token_ids"], "seed": 0, "logprobs": 1}
            headers = {"X-data-parallel-rank": replica}
            reply = server.http.post("/v1/completions", json=body, headers=headers).json()
            details = reply["usage"]["prompt_tokens_details"] or {}
            return reply["choices"], details.get("cached_tokens", 0)

        answers = []
        for name in ("llama-r8", "llama-r64"):
            path = str(ADAPTERS / name)
            body = {"lora_name": "a", "lora_path": path, "load_inplace": True}
            assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
            answers.append(complete(PROMPTS[0], "0"))
            assert complete(PROMPTS[0], "1") == answers[-1]
        assert answers[0] != answers[1]

        assert [complete(prompt)[1] for prompt in PROMPTS[1:4] * 2] == [0] * 3 + [32] * 3
        server.engine.reset_prefix_cache()
        assert [complete(PROMPTS[0], replica)[1] for replica in "01"] == [0, 0]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_losing_a_replica_under_load_changes_no_answer(blow, hosts, caplog, monkeypatch):
    common = {"max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    bodies = [
        common | {"prompt": one["prompt_token_ids"], "seed": seed, "n": 1 + seed % 2}
        for seed, one in enumerate(PROMPTS)
    ]
    pattern = {"ignore_eos": False, "structured_outputs": {"regex": "[a-f]{400}"}}
    bodies += [body | pattern for body in bodies[:2]]
    before = set(processes_under(os.getpid()))
    flags = ["-dp", "2", "--hostfile", hosts, "--replica-silence-seconds", "3"]
    with Server(LLAMA, *flags) as server, ThreadPoolExecutor(len(bodies)) as pool:
        victim, _ = new_ranks(before)

        def answer(index):
            headers = {"X-data-parallel-rank": str(index % 2)}
            reply = server.http.post("/v1/completions", json=bodies[index], headers=headers)
            return reply.json()["choices"]

        def advance_and_strike(*arguments):
            """Each replica has a constrained request, which cannot end without its masks."""
            if next(num_masks) == 20:
                os.kill(victim, blow)
            advance(*arguments)

        expected = list(pool.map(answer, range(len(bodies))))
        advance, num_masks = MaskFeeder.advance, itertools.count()
        monkeypatch.setattr(MaskFeeder, "advance", advance_and_strike)
        server.engine.pause()
        answers = pool.map(answer, range(len(bodies)))
        wait_until(lambda: server.engine.stats().num_waiting == sum(one["n"] for one in bodies))
        server.engine.resume()
        assert list(answers) == expected

        health = server.http.get("/health")
        (loss,) = health.json()["lost"]
        assert health.status_code == 200
        assert ("silent for 3 seconds" if blow == signal.SIGSTOP else "A rank has ended") in loss
        assert f"{loss} Replicas left: 1 of 2." in caplog.messages
        total = scrape(server)
        assert total("graft:replica_up") == 1
        assert total("graft:replica_retries_total") > 0
        wait_until(lambda: is_gone(victim))


def test_a_crash_spares_the_last_replica_and_the_server_ends_with_it(hosts):
    with serve_process(LLAMA, "-dp", "2", "--hostfile", hosts) as (process, url, log):
        assert "2 replicas serve the model" in log
        job = processes_under(process.pid)
        ranks = new_ranks(set(), process.pid)
        body = {"prompt": "a", "n": 50, "max_tokens": 1000, "ignore_eos": True, "stream": True}
        common = {"json": body, "timeout": PATIENCE_SECONDS}
        with httpx.stream("POST", f"{url}/v1/completions", **common) as reply:
            lines = reply.iter_lines()
            next(lines)
            (first,) = (pid for pid in ranks if seat_of(pid) == "0/2")
            os.kill(first, signal.SIGABRT)
            assert "none is tried on the last one" in "".join(lines)
        assert httpx.get(f"{url}/health").status_code == 200
        ranks.remove(first)
        os.kill(ranks[0], signal.SIGKILL)
        assert process.wait(PATIENCE_SECONDS) == 1
        wait_until(lambda: all(map(is_gone, job)))
        assert "No other replica is left" in process.stderr.read()


@pytest.mark.parametrize(
    ("size", "words"),
    [(2, "needs Open MPI's mpirun"), (10**12, "one engine runs"), (0, "at least")],
)
def test_one_engine_starts_with_a_warning_if_replicas_cannot(
    size, words, hosts, caplog, monkeypatch
):
    monkeypatch.setenv("PATH", "/nowhere")
    assert LLM(LLAMA, data_parallel_size=size, hostfile=hosts).get_world_size() == 1
    assert any("--data-parallel-size" in line and words in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("others", "count"),
    [
        ({"data_parallel_size_local": 2}, 2),
        ({"data_parallel_size_local": 2, "hostfile": "hosts"}, 4),
        ({"data_parallel_rank": 0}, 1),
    ],
)
def test_replicas_that_other_servers_run_are_not_started(others, count):
    options = EngineArgs(LLAMA, data_parallel_size=4, **others).engine_options(LLAMA)
    assert options.data_parallel_size == count
