"""`graft bench`: its structure and arithmetic, and never how long something takes."""

import json
import random
import signal
import subprocess
from dataclasses import asdict
from pathlib import Path
from statistics import median

import pytest
from pydantic import TypeAdapter
from support import ADAPTERS, GRAFT, LLAMA, MODELS, PATIENCE_SECONDS, run_graft

from graft import _core
from graft.args.engine import EngineArgs
from graft.commands.bench.ceilings import Limits, Plan, Span, ceiling
from graft.commands.bench.command import _distinct, _table, run
from graft.commands.bench.processes import family
from graft.commands.bench.results import Results, Row, Run
from graft.commands.bench.servers import BenchmarkError, Reply, Setup, serve
from graft.commands.bench.timed_model import TimedModel
from graft.commands.bench.workloads import MIN_CONTEXT, WORKLOADS, Sizes
from graft.commands.main import parse_args
from graft.errors import GraftError

AWQ = MODELS / "llama-awq"
# From the config of both Llama fixtures: two layers, with 4 and 2 heads of 32.
KV, HEAD = 2 * 64 * 128, 384 * 128
LAYERS = 2 * (KV + 2 * 128 * 128 + 3 * 256 * 128)


def work_of(model, *adapters, **options):
    return _core.count_work(EngineArgs(model, **options).engine_options(model), adapters)


def test_work_is_counted_by_multiplier_and_the_last_layer_only_for_sampled_tokens():
    work = work_of(AWQ, ADAPTERS / "llama-r8")
    base, adapted = work.sampled
    assert (base.int4, base.int8, base.float32) == (LAYERS, HEAD, 0)
    assert base.weight_bytes == pytest.approx(LAYERS / 2 + HEAD, rel=0.1)
    assert (work.unsampled[0].int4, work.unsampled[0].int8) == (LAYERS / 2 + KV, 0)
    # Inputs and outputs of q, k, v, o, gate, up and down. A float32 lane takes two in int16.
    num_weights = 2 * 8 * (256 + 192 + 192 + 256 + 3 * 384)
    assert adapted.float32 == num_weights / 2
    assert adapted.adapter_bytes >= 2 * num_weights
    (layers,) = base.attention
    assert (layers.multiply_adds, layers.cache_bytes) == (2 * 2 * 128, 2 * 2 * 64 * 2)

    exact = work_of(AWQ, int8_rounding=False).sampled[0]
    assert (exact.int4, exact.int8, exact.float32) == (0, 0, LAYERS + HEAD)


def test_experts_windows_and_states_are_counted():
    experts = work_of(MODELS / "qwen3-moe")  # two layers, each of which picks 2 of 5
    assert experts.all_expert_bytes == 2 * 5 * 3 * 64 * 32 * 2
    assert experts.sampled[0].expert_bytes == experts.all_expert_bytes * 2 / 5
    attention = work_of(MODELS / "gemma3-text").sampled[0].attention
    assert {each.window: each.multiply_adds for each in attention} == {20: 256, None: 128}
    assert work_of(MODELS / "qwen3.5-text").sampled[0].state_bytes == 2 * (2 * 16 * 32) * 4


def test_a_step_costs_the_larger_of_its_arithmetic_and_its_reading():
    work = work_of(AWQ)
    decode = Plan(2, [[Span(9, 10), Span(19, 20)]])
    slow_memory = Limits("any", 1, read_bytes=1, int4=1e9, int8=1e9, float32=1e9)
    expected = 2 / (work.sampled[0].weight_bytes + (10 + 20) * 512)
    assert ceiling(decode, work, slow_memory) == pytest.approx(expected)
    slow_sums = Limits("any", 1, read_bytes=1e9, int4=4, int8=2, float32=1)
    expected = 2 / (2 * (LAYERS / 4 + HEAD / 2) + (10 + 20) * 512)
    assert ceiling(decode, work, slow_sums) == pytest.approx(expected)


def test_the_instruction_is_planned_once_for_each_adapter():
    (step,) = WORKLOADS["classify"].plan(Sizes()).steps
    assert sum(span.end - span.begin for span in step) == 8 * 200 + 64 * 60
    assert sum(span.is_sampled for span in step) == 64


@pytest.mark.parametrize("context", [MIN_CONTEXT, 33, 100, 256, 512, 4096, 4128])
def test_workloads_shrink_to_the_context(context):
    sizes = Sizes().within(context)
    assert min(asdict(sizes).values()) >= 1
    assert all(each.setup(sizes).sequence_length <= context for each in WORKLOADS.values())
    assert Sizes().within(4129) == Sizes()


def test_bursts_that_would_be_alike_run_once():
    bursts = ["base", "shared", "mixed"]
    kept = [set(_distinct(bursts, Sizes(num_adapters=count))) for count in (0, 1, 2)]
    assert kept == [{"mixed"}, {"mixed", "base"}, set(bursts)]


def test_engine_flags_reach_the_server_and_secrets_stay_off_its_command_line():
    flags = ["--no-int8-rounding", "--hf-overrides.rms_norm_eps", "1e-6", "--max-model-len", "64"]
    flags += ["--allowed-media-domains", "a.example", "b.example", "--enable-log-requests"]
    given = EngineArgs.from_cli_args(parse_args(["bench", str(AWQ), *flags, "--hf-token=hush"]))
    program, setup = TimedModel(given, [], Sizes()).program, Setup(1, 32)
    words = list(map(str, program.command(setup, 1)))[len(GRAFT) :]
    received = EngineArgs.from_cli_args(parse_args(words))
    assert received.shown() == given.shown() | {"served_model_name": ["base"]}
    assert "hush" not in " ".join(words)
    assert program.environment(setup)["HF_TOKEN"] == "hush"


def test_each_workload_runs_on_a_recurrent_model_with_experts(tmp_path):
    args = EngineArgs(MODELS / "qwen3.5-moe-gptq", max_model_len=48, num_threads=1)
    timed_model = TimedModel(args, [], Sizes(num_adapters=2, burst_requests=3, classify_requests=4))
    timed_model.add_random_adapters(tmp_path)
    with serve(timed_model.program, Setup(4, 48, 2, prefix_caching=True)) as server:
        for name, workload in WORKLOADS.items():
            assert workload.run(server, timed_model.sizes, random.Random(name))[name] > 0


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(0, 1, 1, 0), "0 of 20 top logprobs"),
        (Reply(0, 1, 1, 0, [-1.0] * 20), "add up to more than 1"),
        (Reply(0, 1, 1, 200, [-4.0] * 20), "instruction of another"),
    ],
)
def test_classification_refuses_replies_that_skipped_work(reply, message):
    class Canned:
        def complete(self, *_):
            return reply

    with pytest.raises(BenchmarkError, match=message):
        WORKLOADS["classify"].run(Canned(), Sizes(), random.Random(0))


def test_the_table_gives_median_range_ceiling_and_share():
    rows = {"decode": Row("Decode", "tok/s", 50), "start": Row("Start", "s")}
    runs = [Run("graft", "decode", i, {"decode": x}, 0.5) for i, x in enumerate([45, 30, 40], 1)]
    lines = _table(Results("a\x1b[2J", Sizes(), "CPU", None, rows, runs)).splitlines()
    assert " ".join(lines[1].split()) == "Decode (tok/s) 40.0 30.0 to 45.0 50.0 80%"
    assert lines[2:] == [
        "",
        "a\\x1b[2J, 3 rounds.",
        "CPU.",
        "Other processes disturbed 3 of 3 runs.",
    ]


def test_the_command_reports_each_run_beside_its_ceiling():
    flags = ["--num-threads=1", "--max-model-len=64", "--workloads", "classify", "--rounds=2"]
    done = run_graft("bench", AWQ, *flags, "--json", VLLM_API_KEY="not for this server")
    assert done.returncode == 0, done.stderr
    assert "Classification, 8 adapters, round 2" in done.stderr
    report = json.loads(done.stdout)
    results = TypeAdapter(Results).validate_python(report)
    assert results.as_json() == report
    assert results.limits.num_threads == 1
    assert [(each.workload, each.round) for each in results.runs] == [
        ("classify", 1),
        ("classify", 2),
    ]
    values = results.values("classify")
    summary = {"median": median(values), "min": min(values), "max": max(values)}
    share = median(values) / results.rows["classify"].ceiling
    assert report["summary"] == {"classify": summary | {"share": share}}
    work = work_of(AWQ)
    plan = WORKLOADS["decode"].plan(results.sizes)
    assert results.rows["decode"].ceiling == pytest.approx(ceiling(plan, work, results.limits))


def test_a_signal_gives_the_finished_runs_and_leaves_no_server_and_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    words = [*GRAFT, "bench", LLAMA, "--num-threads=1", "--workloads=shared"]
    words += ["--max-model-len=32", "--rounds=99999"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes) as process:
        try:
            assert any("round 1" in line for line in process.stderr)
            server = family(process.pid)[1]
            assert list(tmp_path.glob("graft-bench-*/lora-7"))
        finally:
            process.terminate()
        table, _ = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 128 + signal.SIGTERM
    assert "16 requests, one adapter (tok/s)" in table
    assert not Path(f"/proc/{server}").exists()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serve", "--model", LLAMA, "--dataset-name", "random"], "`bench serve` is vLLM's"),
        (["throughput", "--input-len", "8"], "--workloads base"),
        ([LLAMA, "--rounds", "0"], "--rounds must be at least 1"),
        ([LLAMA, "--workloads", "fast"], "invalid choice"),
        ([LLAMA, "--max-model-len", "16"], "Raise --max-model-len"),
        ([LLAMA, "--no-enable-lora", "--lora-modules", "a=b"], "Leave one out"),
        ([ADAPTERS / "llama-r8"], "This is an adapter"),
    ],
)
def test_mistakes_are_explained(words, message):
    with pytest.raises(GraftError, match=message):
        run(parse_args(["bench", *map(str, words)]))
