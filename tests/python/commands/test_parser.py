import codecs
import dataclasses
import re

import pytest
import yaml
from support import ROOT

from graft import EngineArgs, OptionError
from graft.args.vllm_flags import VllmFlags
from graft.commands.main import parse_args
from graft.server.args import LoRAModule, ServerArgs

CONFIG = """\
# The model and its server
model: stored
port: 9000
max_model_len: 8K
enable-prefix-caching: false
enforce-eager: true
tokenizer:
served-model-name: [one, 2]
allowed-origins: ["https://a.example"]
limit-mm-per-prompt: {image: 2}
lora-modules:
  - a=x
  - {name: b, path: y}
"""


def parse(*words):
    args = parse_args(["serve", *map(str, words)])
    return EngineArgs.from_cli_args(args), ServerArgs.from_cli_args(args)


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n\r\n").encode(),
        CONFIG.encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_a_config_file_gives_flags(tmp_path, saved):
    (path := tmp_path / "graft.yaml").write_bytes(saved)
    engine, server = parse("--config", path)
    assert engine == EngineArgs(
        "stored",
        max_model_len=8192,
        enable_prefix_caching=False,
        enforce_eager=True,
        served_model_name=["one", "2"],
        limit_mm_per_prompt={"image": 2},
    )
    assert (server.port, server.allowed_origins) == (9000, ["https://a.example"])
    assert server.lora_modules == [LoRAModule("a", "x"), LoRAModule("b", "y")]


@pytest.mark.parametrize("text", ["1.10", "0123456", "off", "no", "1e3", "12:30", "2026-01-01"])
def test_a_value_in_the_file_means_what_it_would_on_the_command_line(tmp_path, text):
    lines = [f"served-model-name: [{text}]", f"api-key: {text}", f"revision: {text}"]
    lines += ["lora-rebase: off", "max-model-len: 8_192", "hf-overrides.a: False"]
    (path := tmp_path / "graft.yaml").write_text("\n".join(lines))
    flags = ["--served-model-name", text, "--api-key", text, "--revision", text]
    flags += ["--lora-rebase=off", "--max-model-len=8192", "--hf-overrides.a=false"]
    assert parse("m", "--config", path) == parse("m", *flags)


@pytest.mark.parametrize(
    ("flags", "unmet"),
    [
        ("-pp 1 -dp 1 -dcp 1 --cpu-offload-gb 0 --no-numa-bind --tokenizer-mode auto", []),
        ("--additional-config.a 1 --cudagraph-capture-sizes 1 2 --enable-reasoning", []),
        ("--load-format runai_streamer --no-tokens-only", []),
        ("-pp 2 --cpu-offload-gb 1", ["--cpu-offload-gb", "--pipeline-parallel-size"]),
        ("--profiler-config x --nnodes 2", ["--nnodes", "--profiler-config"]),
    ],
)
def test_only_a_flag_that_asks_for_what_will_not_happen_draws_a_warning(flags, unmet, caplog):
    parse("m", *flags.split())[0].log_unused()
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert sorted(warning.split()[0] for warning in warnings) == unmet


def test_the_command_line_outranks_the_file(tmp_path):
    (path := tmp_path / "graft.yaml").write_text(CONFIG)
    flags = "--port 8000 --enable_prefix_caching --lora-modules c=z"
    engine, server = parse("typed", f"--config={path}", *flags.split())
    assert (engine.model, engine.enable_prefix_caching, server.port) == ("typed", True, 8000)
    assert server.lora_modules == [LoRAModule("c", "z")]
    assert engine.max_model_len == 8192


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read"),
        ("api-key: 'secret", "not valid YAML"),
        ("- port", "flag: value"),
        ("prot: 1", "'prot' .did you mean --port"),
        ("enforce-eager: maybe", "true or false"),
        ("port: many", "--port"),
        ("config: other.yaml", "'config'"),
    ],
)
def test_a_bad_config_file(tmp_path, text, words):
    path = tmp_path / "graft.yaml"
    if text:
        path.write_text(text)
    with pytest.raises(OptionError, match=words) as raised:
        parse("m", "--config", path)
    assert "secret" not in str(raised.value)


def test_dotted_keys_build_json():
    engine, _ = parse(
        *["m", "--limit_mm_per_prompt.image", "2", "--hf-overrides", '{"a": 1, "b_c": {"f": 0}}'],
        *["--hf-overrides.b_c.d=x=y", "--hf-overrides.e+", "1,two", "-cc.mode", "3", "-O3"],
    )
    assert engine.limit_mm_per_prompt == {"image": 2}
    assert engine.hf_overrides == {"a": 1, "b_c": {"f": 0, "d": "x=y"}, "e": [1, "two"]}
    assert engine.without_effect() == ["compilation_config", "optimization_level"]


def test_flags_for_vllms_runtime_are_accepted_and_listed():
    flags = (
        "-cc {} --attention-backend FLASHINFER "
        "--cpu-offload-gb 4 -pp 2 --enable-expert-parallel --distributed-executor-backend mp "
        "--no-async-scheduling --disable-custom-all-reduce --fully-sharded-loras --block-size 16 "
        "--trust-remote-code --tokenizer-mode auto --swap-space 4 --lora-dtype auto "
        "--disable-log-requests"
    )
    engine, _ = parse("m", "-tp", "1", *flags.split())
    assert len(engine.without_effect()) == sum(word.startswith("-") for word in flags.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--middleware a.b", "--middleware"),
        ("--logits-processors a.b", "--logits-processors"),
        ("--tool-parser-plugin a.py", "--tool-parser-plugin"),
        ("--kv-transfer-config.kv_role both", "--kv-transfer-config"),
        ("--lora-target-modules q_proj", "--lora-target-modules"),
        ("--rope-scaling {}", "hf_overrides"),
        ("-tp 0", "tensor_parallel_size"),
        ("--convert rank", "convert must be auto, none, embed, classify or reward"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--structured-outputs-config.reasoning_parser nobody", "qwen3"),
        ("--enable-auto-tool-choice --tool-call-parser none", "--tool-call-parser"),
        ("--tool-call-parser nobody", "hermes"),
        ("--limit-mm-per-prompt.image", "needs a value"),
        ("--max-model-len lots", "--max-model-len: 'lots'"),
        ("--shutdown-timeout nan", "--shutdown-timeout"),
        ("--allowed-origins [1]", "list of strings"),
        ("--api-key=", "empty"),
        ("--api-keys secret", "--api-keys .did you mean --api-key"),
        ("--masked-token-ids 1 2", "--masked-token-ids"),
        ("--lora-modules nopath", "NAME=PATH"),
        ("--lora-modules a=x a=y", "'a' names two"),
        ("--model other", "named twice"),
    ],
)
def test_a_refusal_names_its_cause(flags, words):
    with pytest.raises(OptionError, match=words) as raised:
        parse("m", *flags.split())
    assert "secret" not in str(raised.value)


def test_the_manifests_config_is_one_that_graft_reads(tmp_path):
    config_map, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (path := tmp_path / "graft.yaml").write_text(config_map["data"]["graft.yaml"])
    assert parse("--config", path, "--lora-dir", tmp_path)[1].shutdown_timeout == 50


def test_the_manual_lists_every_flag():
    manual = (ROOT / "docs/reference/flags.md").read_text()
    names = [field.name for args in (EngineArgs, ServerArgs) for field in dataclasses.fields(args)]
    in_source = {field.name for field in dataclasses.fields(VllmFlags)}
    flags = [name.replace("_", "-") for name in names if name not in in_source]
    assert [flag for flag in flags if not re.search(f"`--(no-)?{flag}[` ]", manual)] == []
