"""The engine's arguments, defined once for `LLM(...)` and for the command line."""

# Fields are made by helpers that stand for values of every type, as dataclasses.field() does.
# ruff: noqa: ANN401, RUF009

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from graft import _core
from graft.errors import OptionError, brief

_AUTO = -1
_INT32_MAX = 2**31 - 1


def parse_size(text: str) -> int:
    """Reads a count as vLLM does: 8k is 8000, 8K is 8192, and auto is -1."""
    if text.strip().lower() in ("auto", "-1"):
        return _AUTO
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgtKMGT]?)", text.strip())
    if match:
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        value = Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1 if suffix else 0)
        if value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{brief(text)} is not a whole number such as 8192, 8K or 8k")


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{brief(text)} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{brief(text)} is not a JSON object")
    return value


def _arg(
    parse: Callable[[str], object],
    description: str,
    *,
    default: object = None,
    limits: tuple[int, int] | None = None,
    short: str | None = None,
) -> Any:
    metadata = {"parse": parse, "help": description, "limits": limits, "short": short}
    return dataclasses.field(default=default, metadata=metadata)


def _count(description: str, low: int = 1, high: int = _INT32_MAX, **rest: Any) -> Any:
    return _arg(parse_size, description, limits=(low, high), **rest)


_NO_EFFECT = "Accepted for vLLM's sake; has no effect."


def _no_effect(parse: Callable[[str], object]) -> Any:
    return _arg(parse, _NO_EFFECT)


@dataclass
class EngineArgs:
    """Each field is also a flag of `graft serve`. None leaves a choice to the engine."""

    model: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str] | None = _arg(
        str, "Folder or hub id of the tokenizer, if not the model's."
    )
    revision: str | None = _arg(str, "Branch, tag or commit of a model on the hub.")
    tokenizer_revision: str | None = _arg(str, "The same for the tokenizer.")
    download_dir: str | None = _arg(str, "Cache folder for downloads.")
    hf_token: str | None = _arg(str, "Hub token, in place of HF_TOKEN.")
    chat_template: str | os.PathLike[str] | None = _arg(
        str, "A Jinja file, a template's text, or the name of one of the model's templates."
    )
    generation_config: str = _arg(
        str,
        "Source of sampling defaults: auto (the model's), vllm (none) or a folder.",
        default="auto",
    )
    override_generation_config: dict[str, Any] | None = _arg(
        parse_json_object, "JSON object that overrides those defaults."
    )
    max_logprobs: int = _count("Most logprobs per token; -1 lifts the cap.", _AUTO, default=20)

    dtype: str | None = _arg(str, "auto, half, float16 or bfloat16; float32 for the reference.")
    quantization: str | None = _arg(
        str,
        "int8, fp8 or bitsandbytes rounds plain weights at load. A checkpoint's own is found.",
        short="-q",
    )
    load_format: str | None = _arg(
        str, "auto or safetensors. bitsandbytes is the same as --quantization bitsandbytes."
    )
    kv_cache_dtype: str | None = _arg(str, "Type of cached keys and values.")
    int8_rounding: bool | None = _arg(
        bool, "Let a quantized model round activations and a 16-bit head to int8."
    )
    max_model_len: int | str | None = _count("Prompt plus output in tokens: 8192, 8K, 8k or auto.")
    max_num_seqs: int | None = _count("Most sequences in one step.")
    max_num_batched_tokens: int | None = _count("Most tokens in one step.")
    enable_prefix_caching: bool | None = _arg(bool, "Reuse the cache of earlier prompts.")
    kv_cache_memory_bytes: int | None = _count("Size of the KV cache, such as 4G.", high=2**63 - 1)
    num_threads: int | None = _count("Compute threads. Default: the CPUs this process may use.")
    seed: int | None = _arg(int, "Seed for requests that bring none.", limits=(0, 2**64 - 1))
    tensor_parallel_size: int | None = _count("Only 1 is supported.", high=1, short="-tp")

    enable_lora: bool | None = _arg(bool, "Adapters are allowed unless this is turned off.")
    max_loras: int | None = _count("Most different adapters in one step. Default: no limit.")
    max_lora_rank: int | None = _count("Highest rank of an adapter. Default: no limit.")
    max_cpu_loras: int | None = _count("Most adapters kept in memory. Default: no limit.")
    lora_memory_bytes: int = _count(
        "Memory for adapters. Default: 2G.", high=2**63 - 1, default=2 * 2**30
    )
    lora_base_model: str | os.PathLike[str] | None = _arg(
        str, "Folder or hub id of the model that adapters were trained on. Default: as each says."
    )
    lora_rebase: str = _arg(
        str,
        "auto moves adapters into the checkpoint's channel scales; off does not.",
        default="auto",
    )

    enforce_eager: bool | None = _no_effect(bool)
    enable_chunked_prefill: bool | None = _no_effect(bool)
    trust_remote_code: bool | None = _no_effect(bool)
    disable_log_stats: bool | None = _no_effect(bool)
    gpu_memory_utilization: float | None = _no_effect(float)
    swap_space: float | None = _no_effect(float)
    block_size: int | None = _no_effect(int)
    device: str | None = _no_effect(str)

    def __post_init__(self) -> None:
        for field in _optional_fields():
            value = getattr(self, field.name)
            setattr(self, field.name, field.default if value is None else _checked(field, value))
        if self.lora_rebase not in ("auto", "off"):
            raise OptionError(f"lora_rebase must be auto or off, not {brief(self.lora_rebase)}.")
        if self.load_format == "bitsandbytes" and self.quantization in (None, "bitsandbytes"):
            self.quantization = "bitsandbytes"
        elif self.load_format not in (None, "auto", "safetensors"):
            raise OptionError(
                f"load_format must be auto, safetensors, or bitsandbytes with no other "
                f"quantization, not {brief(self.load_format)}."
            )

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "hf_token"}
        return f"EngineArgs({', '.join(f'{k}={v!r}' for k, v in shown.items() if v is not None)})"

    def without_effect(self) -> list[str]:
        """The arguments that were given and mean nothing to graft."""
        names = [f.name for f in _optional_fields() if f.metadata["help"] == _NO_EFFECT]
        return [name for name in names if getattr(self, name) is not None]

    def engine_options(self, folder: Path) -> _core.EngineOptions:
        options = _core.EngineOptions()
        for name, value in vars(self).items():
            if value is not None and name != "model" and hasattr(options, name):
                setattr(options, name, value)
        options.model = folder
        return options

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        engine = parser.add_argument_group("engine")
        unused = parser.add_argument_group("accepted for vLLM's sake, with no effect")
        for field in _optional_fields():
            _add_flag(unused if field.metadata["help"] == _NO_EFFECT else engine, field)

    @staticmethod
    def add_some_cli_args(parser: argparse.ArgumentParser, names: Container[str]) -> None:
        for field in _optional_fields():
            if field.name in names:
                _add_flag(parser, field)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        given = [field for field in dataclasses.fields(cls) if field.name in args]
        return cls(**{field.name: getattr(args, field.name) for field in given})


def _add_flag(parser: "argparse._ActionsContainer", field: "dataclasses.Field[Any]") -> None:
    parse, description = field.metadata["parse"], field.metadata["help"]
    flags = filter(None, ["--" + field.name.replace("_", "-"), field.metadata["short"]])
    how = {"action": argparse.BooleanOptionalAction} if parse is bool else {"type": parse}
    parser.add_argument(*flags, help=None if description == _NO_EFFECT else description, **how)


def _optional_fields() -> list["dataclasses.Field[Any]"]:
    return [field for field in dataclasses.fields(EngineArgs) if field.metadata]


def _checked(field: "dataclasses.Field[Any]", value: Any) -> Any:
    """The value in the type that the engine takes. Text is read as the flag would be."""
    name, parse, limits = field.name, field.metadata["parse"], field.metadata["limits"]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and parse is not bool:
        try:
            value = parse(value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise OptionError(f"{name}: {error}.") from error
    if name == "max_model_len" and value == _AUTO:
        return None
    if name == "dtype":  # scripts pass torch.float16 and the like
        return str(value).removeprefix("torch.")
    if limits and (type(value) is not int or not limits[0] <= value <= limits[1]):
        allowed = "{}" if limits[0] == limits[1] else "a whole number from {} to {}"
        raise OptionError(f"{name} must be {allowed.format(*limits)}, not {brief(value)}.")
    expected = dict if parse is parse_json_object else parse
    if expected in (bool, str, dict) and not isinstance(value, expected):
        raise OptionError(f"{name} must be a {expected.__name__}, not {brief(value)}.")
    return value
