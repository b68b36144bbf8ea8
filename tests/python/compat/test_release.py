"""What version 0.1.0 offered still works, and what it stored still opens."""

import json
import logging
import shutil
import subprocess
import sys

import make_release
import pytest
from make_release import BATCH, ORIGINAL, cache_as_downloaded
from support import ADAPTERS, FIXTURES, LLAMA, MODELS, ROOT, read_json, run_graft, write_files

from graft import LLM, LoRARequest, SamplingParams

RELEASE = FIXTURES / "release-0.1.0"
AWQ, R8 = MODELS / "llama-awq", ADAPTERS / "llama-r8"


@pytest.mark.parametrize(
    "part", [make_release.python_interface, make_release.flags, make_release.routes]
)
def test_the_interface_has_only_grown(part):
    released, now = read_json(RELEASE / f"{part.__name__}.json"), part()
    assert released.keys() - now.keys() == set()
    for name, members in released.items():
        assert {key: now[name].get(key) for key in members} == members, name
        added = [value for key, value in now[name].items() if key not in members]
        assert not [one for one in added if one in ("required", "*") or one.isdecimal()], name


def test_modules_are_attributes_after_a_plain_import():
    program = "import graft; graft.tokenizers.get_tokenizer, graft.lora.request.LoRARequest, "
    program += "graft.engine.arg_utils.EngineArgs; assert not hasattr(graft, 'nothing')"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "new_flags",
    [[], ["--gpu-memory-utilization=0.8", "--device=cuda", "--enforce-eager", "--task=generate"]],
)
def test_a_batch_resumes_from_its_journal(new_flags, tmp_path):
    cache_as_downloaded(tmp_path / "hub", ORIGINAL, LLAMA)
    journal = (RELEASE / "batch.partial").read_text()
    write_files(tmp_path, {"in": "\n".join(BATCH), "out.partial": journal})
    words = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--model", ORIGINAL, *new_flags]
    done = run_graft("run-batch", *words, HF_HUB_CACHE=str(tmp_path / "hub"))
    assert "2 of 3 lines are done" in done.stderr
    *kept, new = (tmp_path / "out").read_text().splitlines()
    assert kept == [line.partition(" ")[2] for line in journal.splitlines()[1:]]
    assert json.loads(new)["response"]["status_code"] == 200


def prompt_logprobs(adapter, **arguments):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    request = LoRARequest("a", 1, adapter)
    (output,) = LLM(AWQ, dtype="float32", **arguments).generate(
        {"prompt_token_ids": range(5, 40)}, params, lora_request=request, use_tqdm=False
    )
    return [score.logprob for position in output.prompt_logprobs[1:] for score in position.values()]


def test_cached_scales_are_used_without_the_originals_weights(scale_cache, tmp_path, caplog):
    configs = write_files(tmp_path / "configs", {"config.json": read_json(LLAMA / "config.json")})
    cache_as_downloaded(tmp_path / "hub", ORIGINAL, configs)
    shutil.copytree(RELEASE / "scales", scale_cache)
    with caplog.at_level(logging.INFO, "graft"):
        cached = prompt_logprobs(R8, lora_base_model=ORIGINAL, download_dir=str(tmp_path / "hub"))
    assert "Fitting" not in caplog.text
    assert cached == pytest.approx(prompt_logprobs(R8, lora_base_model=LLAMA), abs=1e-3)
    assert cached != pytest.approx(prompt_logprobs(R8, lora_rebase="off"), abs=0.05)


def test_an_exported_adapter_is_not_rebased_again():
    exported = prompt_logprobs(RELEASE / "rebased", lora_base_model=LLAMA)
    assert exported == prompt_logprobs(RELEASE / "rebased", lora_rebase="off")
    assert exported == pytest.approx(prompt_logprobs(R8, lora_base_model=LLAMA), abs=1e-3)


def test_a_benchmark_result_is_reported():
    command = [sys.executable, "-m", "bench.speed.report", RELEASE / "bench.json"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    stored = read_json(RELEASE / "bench.json")
    for figure, summary in stored["summary"].items():
        (row,) = [
            line for line in table.splitlines() if f"| {stored['rows'][figure]['title']} (" in line
        ]
        assert float(row.split("|")[2]) == pytest.approx(summary["median"], rel=0.01)
