"""LoRA adapters as llama.cpp's converter writes them, against PEFT on the originals."""

import json
import shutil
import subprocess

import httpx
import pytest
from gguf_patches import PATCHES, unpack
from peft_cases import EXACT, SCORE, case_of, engine_for, error_of
from stub_hub import StubHub
from support import FIXTURES, GRAFT, LLAMA, MODELS, read_json, serve_process

from graft import LLM, AdapterError, LoRARequest
from graft.adapters.folder import AdapterFolder

FILES = PATCHES / "adapters"
MODEL_OF = {
    "llama-odd-r3": "llama-odd",
    "llama-qv": "llama",
    "llama4-unwrapped": "llama4",
}


def expected(name):
    if (own := FILES / f"{name}.json").exists():
        model, (case,) = read_json(own).values()
        return case | {"model": model, "logprobs": case["prompt_logprobs"]}
    source = FIXTURES / "peft" / ("rslora-patterns" if name.startswith("ranks") else name)
    if source.exists():
        case = read_json(source / "expected.json")["cases"][0]
        return case | {"logprobs": case["prompt_logprobs"]}
    return case_of(name, MODEL_OF.get(name, name.removesuffix("-all")))[1]


@pytest.mark.parametrize("file", sorted(FILES.glob("*.gguf")), ids=lambda file: file.stem)
def test_on_a_safetensors_base(file):
    assert error_of(file, expected(file.stem)) < EXACT


@pytest.mark.parametrize("name", ["llama-odd-r3", "mixtral-all", "qwen3.5-all"])
def test_on_a_gguf_base(name, tmp_path):
    case = expected(name)
    base, tokenizer = unpack(case["model"], tmp_path), MODELS / case["model"]
    assert error_of(FILES / f"{name}.gguf", case, base, tokenizer=tokenizer) < EXACT


def test_a_folder_may_hold_one_file_but_not_two(tmp_path):
    shutil.copy(FILES / "llama-qv.gguf", tmp_path)
    assert error_of(tmp_path, expected("llama-qv")) < EXACT
    assert engine_for(LLAMA).load_adapter(tmp_path, None).rank == 5
    shutil.copy(FILES / "alora.gguf", tmp_path)
    with pytest.raises(AdapterError, match=r"alora\.gguf, llama-qv\.gguf"):
        engine_for(LLAMA).load_adapter(tmp_path, None)


def test_a_folder_of_adapters_names_a_file_without_its_ending(tmp_path):
    (tmp_path / "team").mkdir()
    file = shutil.copy(FILES / "llama-qv.gguf", tmp_path / "team/sql.gguf")
    assert list(AdapterFolder(str(tmp_path))) == [("team/sql", str(file))]


def test_a_request_reloads_a_file_that_was_replaced(tmp_path):
    llm, file, rows = LLM(LLAMA, dtype="float32"), tmp_path / "a.gguf", []
    for name in ("llama-qv", "ranks"):
        case = expected(name)
        file.write_bytes((FILES / f"{name}.gguf").read_bytes())
        prompt = {"prompt_token_ids": case["prompt"]}
        (output,) = llm.generate(prompt, SCORE, lora_request=LoRARequest("a", 1, file))
        rows.append(output.prompt_logprobs[-1][case["prompt"][-1]].logprob - case["logprobs"][-1])
    assert rows == pytest.approx([0, 0], abs=EXACT)


@pytest.mark.parametrize(
    ("model", "name", "words"),
    [
        ("qwen2", "llama-qv", "architecture' is 'llama', but the model is of type qwen2"),
        ("llama-mha", "llama-qv", r"blk\.0\.attn_q\.weight\.lora_a.*has shape"),
        ("llama", "mixtral-all", "ffn_down_exps.*matches no module"),
    ],
)
def test_an_adapter_for_another_model_is_refused(model, name, words):
    with pytest.raises(AdapterError, match=words):
        engine_for(MODELS / model).load_adapter(FILES / f"{name}.gguf", None)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data.replace(b"\0lora", b"\0loha"), "adapter.type' is 'loha'"),
        (lambda data: data.replace(b"0.attn_q.weight.lora_b", b"9.attn_q.weight.lora_b"), "half"),
        (lambda data: data.replace(b"attn_v.", b"attn_x."), "attn_x.*matches no module"),
    ],
)
def test_a_damaged_file_names_the_cause(damage, words, tmp_path):
    (tmp_path / "a.gguf").write_bytes(damage((FILES / "llama-qv.gguf").read_bytes()))
    with pytest.raises(AdapterError, match=words):
        engine_for(LLAMA).load_adapter(tmp_path / "a.gguf", None)


def test_a_model_is_not_an_adapter(tmp_path):
    with pytest.raises(AdapterError, match="a model or a projector"):
        engine_for(LLAMA).load_adapter(unpack("llama", tmp_path), None)


def test_check_describes_the_adapter():
    flags = ["--static", "--json", "--lora-modules", f"a={FILES / 'llama-qv.gguf'}"]
    done = subprocess.run([*GRAFT, "check", LLAMA, *flags], capture_output=True, check=True)
    (adapter,) = json.loads(done.stdout)["adapters"]
    assert adapter["rank"] == 5
    assert len(adapter["lora_modules"]) == 2


def test_a_server_takes_a_repository_with_one_file_and_a_path_at_the_load_route(tmp_path):
    case, file = expected("llama-qv"), FILES / "llama-qv.gguf"
    repos = {"open/lora": {"main": {"README.md": b"", "lora-f16.gguf": file.read_bytes()}}}
    body = {"prompt": case["prompt"], "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    with StubHub(repos) as hub:
        flags = ["--dtype", "float32", "--lora-modules", "a=open/lora"]
        variables = hub.environment(tmp_path) | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with (
            serve_process(LLAMA, *flags, **variables) as (_, url, _),
            httpx.Client(base_url=url, trust_env=False) as client,
        ):
            loaded = {"lora_name": "b", "lora_path": str(file)}
            client.post("/v1/load_lora_adapter", json=loaded).raise_for_status()
            for name in "ab":
                reply = client.post("/v1/completions", json=body | {"model": name})
                assert reply.json()["choices"][0]["token_ids"] == case["greedy"]
    assert hub.downloads == ["lora-f16.gguf"]
