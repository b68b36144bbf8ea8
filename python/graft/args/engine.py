"""The engine's arguments, defined once for `LLM(...)` and for the command line."""

# The helpers that make fields return dataclasses.field().
# ruff: noqa: RUF009

import argparse
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft import _core
from graft.args.fields import (
    AUTO,
    NO_PLUG_INS,
    choice,
    count,
    lenient_count,
    no_effect,
    option,
    parse_json_object,
    refused,
    seconds,
    switch,
)
from graft.args.image_limits import read_image_limits
from graft.args.vllm_flags import VllmFlags
from graft.base.environment import is_switched_on
from graft.checkpoint.hub import Hub, downloaded_projector
from graft.errors import OptionError, brief
from graft.images.limits import ImageLimits
from graft.parsers.detection import REASONING_PARSERS

# The options that include/graft/engine_options.inc declares, each with its help.
_HELP = _core.OPTION_HELP
_INT64_MAX = 2**63 - 1
_LORA_MEMORY_BYTES = 2 * 2**30
_PATCH_CONFIG = "Put the setting in hf_overrides."
_ONE_KIND_OF_SHARING = "graft shares a model only with --tensor-parallel-size."
_LAYOUTS = "graft reads Hugging Face's files, as transformers does, or Mistral's."
_LAYOUT_OPTIONS = ("config_format", "tokenizer_mode")
# The files decide the format, and vLLM's loaders of safetensors files differ only in speed.
_SAFETENSORS_LOADERS = ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_LOAD_FORMATS = ("auto", "hf", "gguf", "mistral", *_SAFETENSORS_LOADERS)
# vLLM's shorthand arguments, old and new, each with the key of speculative_config that it sets.
_SPECULATIVE_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}
# The runner and the conversion that each value of `task` stands for.
_TASKS = {
    "auto": (None, None),
    "generate": ("generate", None),
    **dict.fromkeys(("embed", "embedding"), ("pooling", "embed")),
    "classify": ("pooling", "classify"),
    **dict.fromkeys(("score", "reward"), ("pooling", None)),
}


@dataclass(repr=False)
class EngineArgs(VllmFlags):
    """Each field is also a flag of `graft serve`. None leaves a choice to the engine."""

    help_title = "engine"

    model: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str] | None = option(
        str, "Folder, hub id or GGUF file of the tokenizer, if not the model's."
    )
    revision: str | None = option(str, "Branch, tag or commit of a model on the hub.")
    tokenizer_revision: str | None = option(str, "Branch, tag or commit of the tokenizer.")
    download_dir: str | None = option(str, "Cache folder for downloads.")
    hf_token: str | None = option(str, "Hub token, in place of HF_TOKEN.", is_secret=True)
    chat_template: str | os.PathLike[str] | None = option(
        str, "A Jinja file, a template's text, or the name of one of the model's templates."
    )
    generation_config: str = option(
        str,
        "Source of sampling defaults: auto (the model's), vllm (none) or a folder.",
        default="auto",
    )
    override_generation_config: dict[str, Any] | None = option(
        parse_json_object, "Overrides the generation config's sampling defaults."
    )
    max_logprobs: int = count("Most logprobs per token; -1 lifts the cap.", AUTO, default=20)

    dtype: str | None = option(str, _HELP["dtype"])
    quantization: str | None = option(
        str,
        _HELP["quantization"],
        short="-q",
    )
    load_format: str | None = option(
        str,
        f"auto, safetensors or gguf. {_HELP['load_format']} bitsandbytes is the same as "
        "--quantization bitsandbytes.",
    )
    kv_cache_dtype: str | None = option(str, _HELP["kv_cache_dtype"])
    int8_rounding: bool | None = option(bool, _HELP["int8_rounding"])
    max_model_len: int | str | None = count(_HELP["max_model_len"])
    max_num_seqs: int | None = count(_HELP["max_num_seqs"])
    max_num_batched_tokens: int | None = count(_HELP["max_num_batched_tokens"])
    enable_prefix_caching: bool | None = option(bool, _HELP["enable_prefix_caching"])
    kv_cache_memory_bytes: int | None = count(_HELP["kv_cache_memory_bytes"], high=_INT64_MAX)
    num_threads: int | None = count(_HELP["num_threads"])
    seed: int | None = option(int, _HELP["seed"], limits=(0, 2**64 - 1), metavar="N")
    tensor_parallel_size: int | None = count(
        _HELP["tensor_parallel_size"], high=256, default=1, short="-tp"
    )

    enable_lora: bool | None = option(bool, "Adapters are allowed unless this is turned off.")
    max_loras: int | None = count(_HELP["max_loras"])
    max_lora_rank: int | None = count(_HELP["max_lora_rank"])
    max_cpu_loras: int | None = count("Most adapters kept in memory. Default: no limit.")
    lora_memory_bytes: int = count(
        _HELP["lora_memory_bytes"],
        high=_INT64_MAX,
        default=_LORA_MEMORY_BYTES,
    )
    lora_base_model: str | os.PathLike[str] | None = option(
        str, "Folder or hub id of the model that adapters were trained on. Default: as each says."
    )
    lora_rebase: str = choice(
        "auto rebases adapters into the checkpoint's channel scales; off serves them as stored.",
        "auto",
        "off",
    )

    enforce_eager: bool | None = option(bool, _HELP["enforce_eager"])
    enable_chunked_prefill: bool | None = no_effect(bool)
    trust_remote_code: bool | None = no_effect(bool)
    disable_log_stats: bool = switch("Do not log the server's throughput every 10 seconds.")
    gpu_memory_utilization: float | None = option(
        float, _HELP["gpu_memory_utilization"], metavar="SHARE"
    )
    swap_space: float | None = no_effect(float)
    block_size: int | None = no_effect(int)
    device: str | None = option(
        str,
        _HELP["device"],
        metavar="auto|cuda|cpu",
    )

    served_model_name: str | list[str] | None = option(
        str,
        "Names of the base model; replies carry the first. Default: MODEL.",
        is_list=True,
        metavar="NAME",
    )
    enable_log_requests: bool = switch("Log each request's id, model, sizes and end.")
    hf_overrides: dict[str, Any] | None = option(parse_json_object, _HELP["hf_overrides"])
    scheduling_policy: str = choice(_HELP["scheduling_policy"], "fcfs", "priority")
    logprobs_mode: str = choice(
        _HELP["logprobs_mode"],
        "raw_logprobs",
        "raw_logits",
        "processed_logprobs",
        "processed_logits",
    )
    reasoning_parser: str | None = option(
        str,
        "The markers around the model's reasoning. Default: auto, which goes by the checkpoint.",
        choices=REASONING_PARSERS,
    )
    expert_lora_layout: str | None = option(
        str,
        _HELP["expert_lora_layout"],
        choices=("rank_major", "grouped_by_expert"),
    )
    hostfile: str | os.PathLike[str] | None = option(str, _HELP["hostfile"], metavar="FILE")
    language_model_only: bool = switch(_HELP["language_model_only"])
    limit_mm_per_prompt: dict[str, Any] | None = option(
        parse_json_object, 'Most images in a prompt, as {"image": 4}. Default: 128.'
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        parse_json_object, _HELP["mm_processor_kwargs"]
    )
    allowed_local_media_path: str | None = option(
        str, "The folder from which file: URLs may be read. Default: none.", metavar="FOLDER"
    )
    allowed_media_domains: list[str] | None = option(
        str,
        "The only hosts from which images are fetched. Default: any public one.",
        is_list=True,
        metavar="HOST",
    )
    allow_private_media_addresses: bool = switch("Let image URLs reach private addresses.")
    media_io_kwargs: dict[str, Any] | None = option(
        parse_json_object,
        'May set the background of transparent images, as {"image": {"rgba_background_color": '
        "[0, 0, 0]}}.",
    )
    max_image_bytes: int | None = count("Largest file of an image. Default: 32M.")
    max_image_pixels: int | None = count("Most pixels in an image. Default: 64M.")
    image_fetch_timeout: float | None = seconds(
        "Time to fetch an image. Default: VLLM_IMAGE_FETCH_TIMEOUT, or 10."
    )
    structured_outputs_config: dict[str, Any] | None = option(
        parse_json_object, "May hold reasoning_parser, and a backend, which is always llguidance."
    )

    runner: str | None = option(str, _HELP["runner"], choices=("auto", "generate", "pooling"))
    convert: str | None = option(
        str, _HELP["convert"], choices=("auto", "none", "embed", "classify", "reward")
    )
    task: str | None = option(
        str, "vLLM's earlier flag, which sets --runner and --convert.", choices=tuple(_TASKS)
    )
    lora_dtype: str | None = no_effect(str)
    tokenizer_mode: str | None = option(
        str,
        "mistral reads tekken.json or tokenizer.model.v*, and writes mistral-common's prompts, "
        "where a folder has Hugging Face's tokenizer too.",
        unmet=_LAYOUTS,
    )
    speculative_config: dict[str, Any] | None = option(
        parse_json_object,
        _HELP["speculative_config"],
        short="-sc",
    )
    compilation_config: object = no_effect(str, short="-cc")
    optimization_level: int | None = no_effect(int, short="-O")
    attention_backend: str | None = no_effect(str)
    cpu_offload_gb: float | None = no_effect(float, unmet="A model stays on one device.")
    pipeline_parallel_size: int | None = no_effect(int, short="-pp", unmet=_ONE_KIND_OF_SHARING)
    data_parallel_size: int | None = option(
        int, _HELP["data_parallel_size"], short="-dp", metavar="N"
    )
    enable_expert_parallel: bool | None = no_effect(bool, short="-ep")
    distributed_executor_backend: str | None = no_effect(str)
    async_scheduling: bool | None = no_effect(bool)
    disable_custom_all_reduce: bool | None = no_effect(bool)
    disable_cascade_attn: bool | None = no_effect(bool)
    disable_log_requests: bool | None = no_effect(bool)
    fully_sharded_loras: bool | None = no_effect(bool)
    enable_tower_connector_lora: bool | None = no_effect(bool)
    guided_decoding_backend: str | None = no_effect(str)
    mamba_cache_mode: str | None = no_effect(str)
    max_cudagraph_capture_size: int | None = no_effect(int)
    max_seq_len_to_capture: int | None = no_effect(int)
    max_parallel_loading_workers: int | None = no_effect(int)
    mm_encoder_tp_mode: str | None = no_effect(str)
    mm_processor_cache_gb: float | None = no_effect(float)
    mm_processor_cache_type: str | None = no_effect(str)
    disable_mm_preprocessor_cache: bool | None = no_effect(bool)
    skip_mm_profiling: bool | None = no_effect(bool)
    prefix_caching_hash_algo: str | None = no_effect(str)
    use_tqdm_on_load: bool | None = no_effect(bool)

    lora_target_modules: list[str] | None = refused(
        "graft applies every tensor of an adapter. Remove the others from its file.", is_list=True
    )
    logits_processors: list[str] | None = refused(NO_PLUG_INS, is_list=True)
    kv_transfer_config: object = refused("Each replica keeps its own cache. Leave it out.")
    pooler_config: dict[str, Any] | None = option(parse_json_object, _HELP["pooler_config"])
    rope_scaling: object = refused(_PATCH_CONFIG)
    rope_theta: object = refused(_PATCH_CONFIG)
    skip_tokenizer_init: bool | None = refused("Leave it out; prompts may still be ids.", bool)
    disable_sliding_window: bool | None = refused("Lower max_model_len instead.", bool)
    enable_prompt_embeds: bool | None = refused("Send text or token ids.", bool)
    enable_sleep_mode: bool | None = no_effect(bool)  # sleep always works

    spec_method: str | None = option(str, argparse.SUPPRESS)
    spec_model: str | None = option(str, argparse.SUPPRESS)
    spec_tokens: int | None = count(argparse.SUPPRESS)
    speculative_model: str | None = option(str, argparse.SUPPRESS)
    num_speculative_tokens: int | None = count(argparse.SUPPRESS)
    ngram_prompt_lookup_max: int | None = count(argparse.SUPPRESS)
    ngram_prompt_lookup_min: int | None = count(argparse.SUPPRESS)

    config_format: str | None = option(str, _HELP["config_format"], unmet=_LAYOUTS)
    long_prefill_token_threshold: int | None = count(_HELP["long_prefill_token_threshold"], low=0)
    hf_config_path: str | os.PathLike[str] | None = option(
        str, _HELP["hf_config_path"], metavar="PATH"
    )
    mmproj: str | os.PathLike[str] | None = option(str, _HELP["mmproj"], metavar="FILE")
    otlp_traces_endpoint: str | None = option(
        str, "An OpenTelemetry collector, which gets a span for each request.", metavar="URL"
    )
    data_parallel_size_local: int | None = option(
        int, "Replicas to run here, if there is no --hostfile.", short="-dpl", metavar="N"
    )
    data_parallel_rank: int | None = option(
        int, "The same as --data-parallel-external-lb.", short="-dpn", metavar="N"
    )
    data_parallel_external_lb: bool | None = option(
        bool, "Run one replica: other servers run the rest, behind your own router.", short="-dpe"
    )
    replica_silence_seconds: float | None = seconds(_HELP["replica_silence_seconds"])
    replica_step_seconds: float | None = seconds(_HELP["replica_step_seconds"])
    bf16_rounding: bool | None = option(bool, _HELP["bf16_rounding"])
    override_pooler_config: dict[str, Any] | None = option(
        parse_json_object, "vLLM's earlier name for --pooler-config."
    )

    def __post_init__(self) -> None:
        if str(self.max_model_len).strip().lower() in ("auto", str(AUTO)):
            self.max_model_len = None
        if self.dtype is not None:  # scripts pass torch.float16 and the like
            self.dtype = str(self.dtype).removeprefix("torch.")
        self._coerce_device_arguments()
        self.data_parallel_size = lenient_count("data_parallel_size", self.data_parallel_size)
        self.data_parallel_size_local = lenient_count(
            "data_parallel_size_local", self.data_parallel_size_local
        )
        self.pooler_config = self.pooler_config or self.override_pooler_config or None
        self.override_pooler_config = None
        super().__post_init__()
        self._read_structured_outputs_config()
        self._gather_speculative_config()
        if self.image_limits().max_count == 0:
            self.language_model_only = True
        if self.load_format == "bitsandbytes" and self.quantization in (None, "bitsandbytes"):
            self.quantization = "bitsandbytes"
        elif self.load_format not in (None, *_LOAD_FORMATS):
            raise OptionError(
                f"load_format must be auto, safetensors, gguf, mistral, or bitsandbytes with no "
                f"other quantization, not {brief(self.load_format)}."
            )

    def without_effect(self) -> list[str]:
        others = [name for name in _LAYOUT_OPTIONS if getattr(self, name) not in (None, "mistral")]
        return super().without_effect() + others

    def _coerce_device_arguments(self) -> None:
        """A bad device argument must not stop a start. At worst graft warns and uses the CPU."""
        if self.device is not None:  # scripts pass torch.device("cuda")
            self.device = str(self.device).encode(errors="replace").decode()
        if self.enforce_eager is not None:
            self.enforce_eager = bool(self.enforce_eager)
        if self.gpu_memory_utilization is not None:
            try:
                self.gpu_memory_utilization = float(self.gpu_memory_utilization)
            except (TypeError, ValueError, OverflowError):
                self.gpu_memory_utilization = math.nan

    def _read_structured_outputs_config(self) -> None:
        config = dict(self.structured_outputs_config or {})
        config.pop("backend", None)
        if parser := config.pop("reasoning_parser", None):
            self.reasoning_parser = self.reasoning_parser or parser
            super().__post_init__()
        if unknown := [key for key, value in config.items() if value]:
            raise OptionError(
                f"structured_outputs_config: {brief(unknown[0])} is not supported. Leave it out, "
                "or set it in each request's structured_outputs."
            )

    def _gather_speculative_config(self) -> None:
        given = self.speculative_config or {}
        config = {str(key).replace("-", "_"): value for key, value in given.items()}
        for name, key in _SPECULATIVE_KEYS.items():
            value = getattr(self, name)
            if value is not None and config.setdefault(key, value) != value:
                raise OptionError(
                    f"{name} is {brief(value)}, but speculative_config has {key} = "
                    f"{brief(config[key])}. Give only one of them."
                )
            setattr(self, name, None)
        self.speculative_config = config or None

    def image_limits(self) -> ImageLimits:
        return read_image_limits(
            limit_mm_per_prompt=self.limit_mm_per_prompt,
            max_bytes=self.max_image_bytes,
            max_pixels=self.max_image_pixels,
            fetch_seconds=self.image_fetch_timeout,
            local_path=self.allowed_local_media_path,
            domains=self.allowed_media_domains,
            allows_private_addresses=bool(self.allow_private_media_addresses),
            media_io_kwargs=self.media_io_kwargs,
        )

    def hub(self) -> Hub:
        return Hub(
            self.download_dir,
            self.hf_token,
            wants_mistral_weights=self.load_format == "mistral",
            wants_mistral_tokenizer=self.tokenizer_mode == "mistral",
        )

    def fetch_model(self) -> Path:
        """The model's folder or GGUF file, downloaded if need be."""
        return self.hub().model(
            os.fspath(self.model), self.revision, with_projector=self.wants_own_projector
        )

    @property
    def wants_own_projector(self) -> bool:
        return not self.language_model_only and not self.mmproj

    def fetch_config(self) -> Path | None:
        """The file or folder that hf_config_path names."""
        return self.hub().config(os.fspath(self.hf_config_path)) if self.hf_config_path else None

    def engine_options(self, folder: Path) -> _core.EngineOptions:
        """Each of the engine's options must be derived here or be a field, or this raises."""
        derived = {
            "model": folder,
            "hf_config_path": self.fetch_config(),
            "mmproj": downloaded_projector(folder) if self.wants_own_projector else self.mmproj,
            "rank_program": Path(_core.__file__).with_name("graft-rank"),
            "instruction_set": None,  # the engine reads GRAFT_ISA
            "kv_cache_memory_bytes": self.kv_cache_memory_bytes or _cache_bytes_of_environment(),
            "allow_long_max_model_len": is_switched_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
            "device_sets_batched_tokens": self.max_num_batched_tokens is None,
            "lora_memory_bytes": self._gpu_adapter_bytes(),
            "data_parallel_size": self._count_own_replicas(),
            **self._runner_options(),
        }
        options = _core.EngineOptions()
        for name in _HELP:
            value = derived[name] if name in derived else getattr(self, name)
            if value is not None:
                setattr(options, name, _as_json(name, value) if isinstance(value, dict) else value)
        return options

    def _count_own_replicas(self) -> int | None:
        """vLLM's flags may count replicas that other servers run."""
        if self.data_parallel_external_lb or self.data_parallel_rank is not None:
            return 1
        return (None if self.hostfile else self.data_parallel_size_local) or self.data_parallel_size

    def _runner_options(self) -> dict[str, str | None]:
        """`runner` and `convert` outrank `task`. A reward model is a checkpoint pooled as it is."""
        is_reward = self.convert == "reward"
        runner, convert = _TASKS["reward" if is_reward else self.task or "auto"]
        return {
            "runner": runner if self.runner in (None, "auto") else self.runner,
            "convert": convert if self.convert in (None, "auto", "reward") else self.convert,
        }

    def _gpu_adapter_bytes(self) -> int | None:
        """The GPU memory to reserve for adapters. None lets the engine size it for the GPU."""
        if self.enable_lora is False:
            return 0
        return None if self.lora_memory_bytes == _LORA_MEMORY_BYTES else self.lora_memory_bytes


class AsyncEngineArgs(EngineArgs):
    """The same fields, under the name that goes with AsyncLLMEngine."""


def _cache_bytes_of_environment() -> int | None:
    text = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip() or "0"
    if not text.replace(".", "", 1).isdecimal() or float(text) >= 2**32:
        raise OptionError(f"VLLM_CPU_KVCACHE_SPACE must be a number of GiB, not {brief(text)}.")
    return int(float(text) * 2**30) or None


def _as_json(name: str, value: dict[str, Any]) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} must hold only what JSON can: {error}.") from error
