"""pytorch_model.bin, against the same weights in safetensors."""

import json

import pytest
from stub_hub import StubHub, files_of
from support import ADAPTERS, FIXTURES, MODELS, answer_with, run_graft, write_files

from graft import LLM, CheckpointError

ADAPTER_OF = {"qwen2": "qwen2-r4", "llama-mha": "llama-mha-r1"}
SHARD = "pytorch_model-00002-of-00002.bin"


def pickled_files(model):
    others = {k: v for k, v in files_of(MODELS / model).items() if "safetensors" not in k}
    return others | files_of(FIXTURES / "pickled" / model)


@pytest.mark.parametrize("model", ADAPTER_OF)
def test_the_answers_are_those_of_safetensors(model, tmp_path):
    llm, twin = LLM(write_files(tmp_path, pickled_files(model))), LLM(MODELS / model)
    for adapter in (None, ADAPTERS / ADAPTER_OF[model]):
        assert answer_with(llm, adapter) == answer_with(twin, adapter)
    # So a tied head is not loaded a second time.
    assert llm._model.engine.info.weight_bytes == twin._model.engine.info.weight_bytes


@pytest.mark.parametrize(
    ("model", "file", "damage", "words"),
    [
        ("qwen2", SHARD, lambda data: None, SHARD),
        ("qwen2", SHARD, lambda data: data[:-100], f"{SHARD}.*truncated"),
        ("llama-mha", "pytorch_model.bin", lambda data: data[:-1], "truncated"),
        (
            "llama-mha",
            "pytorch_model.bin",
            lambda data: data.replace(b"collections\nOrderedDict", b"os\ngetcwd"),
            "'os.getcwd'.*runs no code",
        ),
    ],
)
def test_damage_is_named(model, file, damage, words, tmp_path):
    files = pickled_files(model)
    write_files(write_files(tmp_path, files), {file: damage(files[file])})
    with pytest.raises(CheckpointError, match=words):
        LLM(tmp_path)


def test_a_check_of_a_hub_model_downloads_its_weights_unless_it_is_static(tmp_path):
    files = pickled_files("qwen2")
    with StubHub({"o/m": {"main": files | {"training_args.bin": b"never read"}}}) as hub:

        def check(*words):
            result = run_graft("check", "o/m", "--json", *words, **hub.environment(tmp_path))
            assert result.returncode == 0, result.stdout + result.stderr
            return json.loads(result.stdout)["checkpoint"]["formats"]

        formats = check("--static")
        assert SHARD not in hub.downloads
        assert 0 < sum(size for name, size in hub.ranges if name == SHARD) < len(files[SHARD]) / 4
        assert check() == formats
    assert sorted(hub.downloads) == sorted(files)
