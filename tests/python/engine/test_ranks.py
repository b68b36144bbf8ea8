"""Tensor parallelism, with real MPI jobs. Every answer must have the bits of one process's."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import httpx
import numpy as np
import pytest
from gguf_patches import model_of, unpack
from jobs import ONLY_THIS_MACHINE, is_gone, processes_under, question_about
from repack import narrowed, read_tensors, repack
from support import (
    ADAPTERS,
    ENDLESS,
    FIXTURES,
    LLAMA,
    MODELS,
    PATIENCE_SECONDS,
    Server,
    edited_copy,
    read_json,
    serve_process,
    wait_until,
    wait_until_idle,
)

from bench.models.tensor_files import write_tensors
from graft import LLM, LoRAMix, LoRARequest, SamplingParams, _core
from graft.errors import GraftError

PROMPT = [(7 * i * i + 3 * i) % 270 for i in range(70)]
OWN = "/proc/self/cwd/own"  # another folder for each process
SAMPLING = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=3, prompt_logprobs=1)


@pytest.fixture(autouse=True, scope="module")
def without_probing_for_network_cards():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ONLY_THIS_MACHINE.items():
            patch.setenv(name, value)
        yield


def bits(output):
    return output.prompt_logprobs, output.outputs[0].token_ids, output.outputs[0].logprobs


def answers(model, adapters, num_ranks, *, image=None, prompt=PROMPT, **options):
    """The base and each adapter in one batch, in several steps, and then from the prefix cache."""
    options |= {"num_threads": 1, "max_num_batched_tokens": 50}
    llm = LLM(model, tensor_parallel_size=num_ranks, **options)
    loras = [None] + [LoRARequest(str(i), i + 1, path) for i, path in enumerate(adapters)]
    common = {"lora_request": loras, "use_tqdm": False}
    prompts = [{"prompt_token_ids": prompt}] * len(loras)
    outputs = llm.generate(prompts, SAMPLING, **common)
    assert len({str(bits(output)) for output in outputs}) == len(loras)
    cached = llm.generate(prompts, SamplingParams(seed=2, max_tokens=2, logprobs=1), **common)
    assert all(output.num_cached_tokens >= 48 for output in cached)
    if image:
        outputs += llm.chat([question_about(image)] * len(loras), SAMPLING, **common)
    return [bits(output) for output in outputs + cached]


def assert_same_on(rank_counts, *arguments, **options):
    alone = answers(*arguments, 1, **options)
    for count in rank_counts:
        assert answers(*arguments, count, **options) == alone, f"{count} ranks"


@pytest.mark.parametrize(
    ("model", "adapters", "image"),
    [
        # Two KV heads for four ranks, and an adapter on k_proj.
        ("llama-awq", ["llama-r8", "llama-r64", "llama-head"], None),
        ("mistral", ["mistral-r4"], None),
        ("qwen2", ["qwen2-r4"], None),
        ("qwen3", ["qwen3-r4"], None),
        ("qwen3-moe", ["qwen3-moe-all", "qwen3-moe-fused"], None),
        ("qwen3.5", ["qwen3.5-all", "qwen3.5-dora-norms"], "tiny.png"),
        ("qwen3.5-moe-gptq", ["qwen3.5-moe-all"], None),
        ("qwen2.5-vl", ["qwen2.5-vl-all"], "tall.png"),
        ("qwen3-vl-moe", ["qwen3-vl-moe-all"], "tiny.png"),
        ("mistral3", ["mistral3-all"], "tiny.png"),
        ("gemma4-unified", ["gemma4-unified-all"], "tiny.png"),
        ("llama4", ["llama4-all"], "tiny.png"),
        ("internvl-bnb8-mlp1", ["internvl-chat-all"], "tiny.png"),
        ("gemma3", ["gemma3-all"], "tiny.png"),
        ("gemma4", ["gemma4-all"], "tiny.png"),
        ("gemma4-moe", ["gemma4-moe-all"], None),
    ],
)
def test_every_family_has_the_same_bits_on_one_to_four_ranks(model, adapters, image):
    assert_same_on((2, 3, 4), MODELS / model, [ADAPTERS / name for name in adapters], image=image)


@pytest.mark.parametrize(
    ("model", "overlay", "config", "adapters"),
    [
        ("qwen3", "residual", {}, ["two-labels", "five-tags"]),
        ("gemma3-text", "embeddinggemma", {"use_bidirectional_attention": True}, ["own-modules"]),
        ("gemma3-text", "logit-score", {}, []),
    ],
)
def test_pooling_has_the_same_bits_on_two_ranks(model, overlay, config, adapters, tmp_path):
    for folder in (MODELS / model, FIXTURES / "pooling/overlays" / overlay):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    loras = [None] + [LoRARequest(n, 1, FIXTURES / "pooling/adapters" / n) for n in adapters]
    options = {"num_threads": 1, "max_num_batched_tokens": 50, "hf_overrides": config}

    def values_on(num_ranks):
        llm = LLM(tmp_path, tensor_parallel_size=num_ranks, **options)
        prompts = [{"prompt_token_ids": PROMPT}] * len(loras)
        outputs = llm.encode(prompts, lora_request=loras, use_tqdm=False)
        return [output.outputs.data.tolist() for output in outputs]

    alone = values_on(1)
    assert all(alone)
    assert values_on(2) == alone


def test_a_mix_has_the_same_bits_on_two_ranks_before_and_after_a_sleep():
    mix = LoRAMix(
        (LoRARequest(name, 1, ADAPTERS / name), weight)
        for name, weight in {"qwen3.5-moe-all": 0.7, "qwen3.5-moe-down": -0.4}.items()
    )
    seen = []
    for num_ranks in (1, 2):
        llm = LLM(MODELS / "qwen3.5-moe", tensor_parallel_size=num_ranks, num_threads=1)
        assert llm.get_world_size() == num_ranks
        for _ in range(2):
            (output,) = llm.generate({"prompt_token_ids": PROMPT}, SAMPLING, lora_request=mix)
            seen.append((bits(output), output.adapter_version))
            llm.sleep()
            llm.wake_up()
    assert seen == seen[:1] * 4


@pytest.mark.parametrize(
    ("name", "adapter"),
    [("qwen3.5+q4_k_m", "qwen3.5-dora-norms"), ("qwen3-next+q4_0", "qwen3-next-all")],
)
def test_gguf_blocks_have_the_same_bits_on_two_ranks(name, adapter, tmp_path):
    tokenizer = MODELS / model_of(name)
    assert_same_on((2,), unpack(name, tmp_path), [ADAPTERS / adapter], tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("model", "adapter", "options"),
    [
        ("llama-gptq", "llama-r8", {"kv_cache_dtype": "int8"}),
        ("llama-fp8", "llama-r8", {"kv_cache_dtype": "fp8"}),
        ("llama-nf4", "llama-r8", {"dtype": "float32"}),
        ("llama-nvfp4", "llama-r8", {}),
        ("llama-odd", "llama-odd-r3", {"quantization": "int8"}),
        ("llama4-text", "llama4-text-all", {"quantization": "fp8"}),
        ("gemma2", "gemma2-all", {}),
        ("gpt2", "gpt2-dora", {"quantization": "int8"}),
        ("muse-glimmer", "muse-glimmer-all", {}),
        ("olmo3", "olmo3-all", {}),
        ("phi3", "phi3-dora", {"quantization": "bitsandbytes"}),
        ("gpt-oss-mxfp4", "gpt-oss-all", {}),
        ("deepseek-v3", "deepseek-v3-all", {"quantization": "fp8"}),
        ("granite-hybrid", "granite-hybrid-all", {"quantization": "int8"}),
        ("lfm2", "lfm2-all", {}),
        ("nemotron-h", "nemotron-h-all", {}),
        ("qwen3-next", "qwen3-next-all", {}),
    ],
)
def test_formats_and_options_have_the_same_bits_on_three_ranks(model, adapter, options):
    assert_same_on((3,), MODELS / model, [ADAPTERS / adapter], **options)


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ("gemma3", {"method": "ngram", "prompt_lookup_min": 2}),
        ("qwen3.5", {"method": "ngram", "prompt_lookup_min": 2}),
        ("qwen3.5", {"model": str(MODELS / "qwen3.5-text"), "adaptive": False}),
        (
            "qwen3.5-moe",
            {
                "method": "mtp",
                "model": str(MODELS / "../drafts/mtp-qwen3.5-moe"),
                "adaptive": False,
            },
        ),
    ],
)
def test_drafts_and_copied_blocks_have_the_same_bits_on_two_ranks(model, config):
    params = SamplingParams(seed=1, max_tokens=30, allowed_token_ids=[5, 6], logprobs=1)

    def run(**options):
        llm = LLM(MODELS / model, num_threads=1, **options)
        prompts = [{"prompt_token_ids": PROMPT[:length]} for length in (40, 25)]
        outputs = [bits(llm.generate(prompt, params, use_tqdm=False)[0]) for prompt in prompts]
        return outputs, llm._model.engine.stats()

    outputs, stats = run(tensor_parallel_size=2, speculative_config=config)
    assert outputs == run(enable_prefix_caching=False)[0]
    assert 0 < sum(stats.num_accepted_tokens_per_position) < stats.num_draft_tokens


def test_an_input_that_two_ranks_could_not_split_between_groups_is_not_split(tmp_path):
    """The MLP is 896 wide: seven groups of 128."""
    plain = edited_copy(
        LLAMA,
        tmp_path / "plain",
        {"config.json": read_json(LLAMA / "config.json") | {"intermediate_size": 896}},
    )
    rng = np.random.default_rng(0)
    tensors = read_tensors(plain)
    for name in [name for name in tensors if ".mlp." in name]:
        shape = (128, 896) if "down_proj" in name else (896, 128)
        tensors[name] = rng.normal(0, 0.05, shape).astype(np.float32)
    write_tensors(plain / "model.safetensors", {k: narrowed(v) for k, v in tensors.items()})
    (tmp_path / "awq").mkdir()
    repack(plain, tmp_path / "awq", "awq")
    assert_same_on((2,), tmp_path / "awq", [ADAPTERS / "llama-qv"])


def test_pefts_options_have_the_same_bits_on_three_ranks():
    names = ["dora", "added-tokens", "saved-modules", "tokens", "embeddings", "lora-bias", "alora"]
    alora = read_json(FIXTURES / "peft/alora/adapter_config.json")["alora_invocation_tokens"]
    adapters = [FIXTURES / "peft" / name for name in names]
    assert_same_on((3,), LLAMA, adapters, prompt=PROMPT[:40] + alora + PROMPT[40:])


def test_adapters_load_swap_and_fail_while_serving_and_masks_reach_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    cut = edited_copy(ADAPTERS / "llama-r8", tmp_path / "cut", {"adapter_model.safetensors": b"x"})

    def session(*flags):
        with Server(LLAMA, "--num-threads", "1", *flags) as server:
            replies = []
            for path in (ADAPTERS / "llama-r8", cut, ADAPTERS / "llama-r64"):
                body = {"lora_name": "a", "lora_path": str(path), "load_inplace": True}
                status = server.http.post("/v1/load_lora_adapter", json=body).status_code
                reply = server.complete(model="a", prompt=PROMPT, temperature=0, logprobs=2)
                replies.append((status, reply))
            pattern = {"regex": "[a-c]{6}"}
            replies.append(server.complete(prompt="a", seed=1, structured_outputs=pattern))
            refused = {"prompt": "a", "allowed_token_ids": [10**6]}
            assert server.http.post("/v1/completions", json=refused).status_code == 400
            wait_until_idle(server.engine)
            return replies

    first, after_failure, swapped, _ = replies = session("-tp", "2")
    assert first[0] == swapped[0] == 200 != after_failure[0]
    assert first[1] == after_failure[1] != swapped[1]
    assert replies == session()


def engine_whose_rank_1_sees(other, instead_of, tmp_path):
    """At OWN, rank 0 finds a copy of `instead_of`, and rank 1 one of `other`, or nothing."""
    for rank, source in enumerate((instead_of, other)):
        (tmp_path / str(rank)).mkdir()
        if source:
            shutil.copytree(source, tmp_path / str(rank) / "own")
    program = tmp_path / "rank"
    real = Path(_core.__file__).with_name("graft-rank")
    program.write_text(f'#!/bin/sh\ncd "{tmp_path}/$OMPI_COMM_WORLD_RANK" && exec "{real}" "$@"\n')
    program.chmod(0o755)
    options = _core.EngineOptions()
    options.model = OWN if instead_of == LLAMA else LLAMA
    options.tensor_parallel_size, options.num_threads, options.rank_program = 2, 1, program
    return _core.Engine(options)


@pytest.mark.parametrize(
    ("other", "words"), [(None, "no such folder"), (MODELS / "llama-gptq", "another checkpoint")]
)
def test_a_model_that_one_rank_cannot_load_fails_with_that_ranks_reason(other, words, tmp_path):
    before = processes_under(os.getpid())
    with pytest.raises(_core.CheckpointError, match=f"Rank 1, on .*{words}"):
        engine_whose_rank_1_sees(other, LLAMA, tmp_path)
    assert processes_under(os.getpid()).keys() <= before.keys()


@pytest.mark.parametrize(
    ("other", "words"), [(None, "own"), (ADAPTERS / "llama-qv", "another adapter")]
)
def test_an_adapter_that_one_rank_cannot_load_fails_on_all(other, words, tmp_path):
    engine = engine_whose_rank_1_sees(other, ADAPTERS / "llama-r8", tmp_path)
    with pytest.raises(_core.AdapterError, match=f"Rank 1, on .*{words}"):
        engine.load_adapter(OWN)
    request = _core.Request()
    request.prompt_token_ids = PROMPT
    request.sampling.max_tokens = 1
    request.adapter = engine.load_adapter(ADAPTERS / "llama-r64")
    engine.submit([request])
    assert len(engine.poll(PATIENCE_SECONDS)[0].token_ids) == 1
    engine.stop()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_fails_open_requests_and_health_and_ends_every_process(victim):
    with serve_process(LLAMA, "-tp", "2", "--num-threads", "1") as (process, url, _):
        job = processes_under(process.pid)
        ranks = sorted(pid for pid, name in job.items() if name == "graft-rank")
        body = ENDLESS | {"n": 100, "stream": True}
        with httpx.stream(
            "POST", f"{url}/v1/completions", json=body, timeout=PATIENCE_SECONDS
        ) as reply:
            lines = reply.iter_lines()
            next(lines)
            os.kill(ranks[victim], signal.SIGKILL)
            assert "A rank has ended" in "".join(lines)
        with contextlib.suppress(httpx.TransportError):  # if the server has ended already
            assert httpx.get(f"{url}/health").status_code == 503
        assert process.wait(PATIENCE_SECONDS) == 1
        wait_until(lambda: all(map(is_gone, job)))
        assert "A rank has ended" in process.stderr.read()


def test_ranks_do_not_outlive_a_killed_server():
    with serve_process(LLAMA, "-tp", "2") as (process, _, log):
        job = processes_under(process.pid)
    assert "2 ranks share the model" in log
    assert sorted(job.values()) == ["graft-rank", "graft-rank", "mpirun"]
    wait_until(lambda: all(map(is_gone, job)))


def test_without_mpirun_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GraftError, match=r"apt-get install .*openmpi-bin"):
        LLM(LLAMA, tensor_parallel_size=2)


def test_a_host_file_is_used_or_named(tmp_path):
    hosts = tmp_path / "hosts"
    with pytest.raises(GraftError, match=f"--hostfile {hosts}: No such file"):
        LLM(LLAMA, tensor_parallel_size=2, hostfile=hosts)
    hosts.write_bytes(b"\xef\xbb\xbf# This machine\r\n\r\nlocalhost slots=2")
    assert_same_on((2,), LLAMA, [], hostfile=hosts)
