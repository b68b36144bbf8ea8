import json
import logging
import re

import pytest
from support import LLAMA, ROOT, run_graft

from graft import LLM, OptionError
from graft.args import vllm_variables


@pytest.mark.parametrize(
    "text", [json.dumps({"org/name": str(LLAMA)}), f"\ufeffa/b /c\r\n\r\norg/name \t{LLAMA}\r\n"]
)
def test_a_model_is_redirected_to_a_folder(text, tmp_path, monkeypatch):
    (tmp_path / "table").write_text(text, encoding="utf-8")
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", str(tmp_path / "table"))
    assert LLM("org/name")._model.folder == LLAMA
    assert run_graft("check", "--static", "org/name", HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.parametrize("text", ['{"a": ', "a b c"])
def test_a_broken_table_is_named(text, tmp_path, monkeypatch):
    (tmp_path / "table").write_text(text)
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", str(tmp_path / "table"))
    with pytest.raises(OptionError, match=r"VLLM_MODEL_REDIRECT_PATH: .*table"):
        LLM(LLAMA)


def test_variables_that_are_not_read_are_named_without_their_values(monkeypatch, caplog):
    given = {"MAX_N_SEQUENCES": "4", "USE_MODELSCOPE": "False", "NEW": "secret", "API_KEY": "k"}
    for name, value in given.items():
        monkeypatch.setenv(f"VLLM_{name}", value)
    with caplog.at_level(logging.INFO, "graft"):
        LLM(LLAMA)
    assert "VLLM_MAX_N_SEQUENCES, VLLM_NEW, VLLM_USE_MODELSCOPE" in caplog.text
    assert re.findall(r"(\w+) is not acted on", caplog.text) == ["VLLM_MAX_N_SEQUENCES"]
    assert not re.search("secret|VLLM_API_KEY", caplog.text)


def test_the_list_of_variables_that_are_read_is_whole():
    source = "".join(path.read_text() for path in (ROOT / "python").rglob("*.py"))
    assert set(re.findall(r'"VLLM_(\w+)"', source)) == set(vllm_variables._READ.split())
