"""The C++ engine: token ids in, token ids and logprobs out. include/graft/ documents each field.

Calls that may take long release the GIL, and every method of Engine may be called from any thread.
"""

import enum
import os
from collections.abc import Sequence

from typing_extensions import Buffer

__version__: str

class GraftError(Exception): ...
class OptionError(GraftError): ...
class CheckpointError(GraftError): ...
class AdapterError(GraftError): ...
class RequestError(GraftError): ...
class EngineStoppedError(GraftError): ...

class EngineOptions:
    model: str | os.PathLike[str]
    dtype: str
    quantization: str
    kv_cache_dtype: str
    int8_rounding: bool
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    max_loras: int | None
    max_lora_rank: int | None
    enable_prefix_caching: bool
    kv_cache_memory_bytes: int | None
    num_threads: int | None
    seed: int
    scheduling_policy: str
    logprobs_mode: str
    hf_overrides: str
    allow_long_max_model_len: bool
    language_model_only: bool
    mm_processor_kwargs: str
    expert_lora_layout: str
    tensor_parallel_size: int
    hostfile: str | os.PathLike[str]
    rank_program: str | os.PathLike[str]
    speculative_config: str
    device: str
    gpu_memory_utilization: float
    enforce_eager: bool
    lora_memory_bytes: int | None
    device_sets_batched_tokens: bool
    long_prefill_token_threshold: int
    def __init__(self) -> None: ...

class EngineInfo:
    model_type: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: list[int]
    instruction_set: str
    num_threads: int
    weight_bytes: int
    kv_cache_bytes: int
    block_size: int
    num_blocks: int
    notes: list[str]
    warnings: list[str]
    may_be_rescaled: bool
    is_awq: bool
    fingerprint: str
    image_tokens: ImageTokens | None
    device: str
    gpu_name: str
    max_num_batched_tokens: int
    lora_memory_bytes: int | None

class EngineStats:
    num_running: int
    num_waiting: int
    num_used_blocks: int
    num_steps: int
    num_computed_tokens: int
    num_generated_tokens: int
    num_preemptions: int
    num_prefix_queries: int
    num_prefix_hits: int
    num_gathers: int
    num_gathered_bytes: int
    num_drafts: int
    num_draft_tokens: int
    num_accepted_tokens_per_position: list[int]
    step_seconds_so_far: float

class Adapter:
    @property
    def rank(self) -> int: ...
    @property
    def num_modules(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def digest(self) -> str: ...
    @property
    def base_model_name(self) -> str: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def num_labels(self) -> int: ...
    @property
    def is_moved(self) -> bool: ...
    @property
    def rebase_note(self) -> str: ...

class ImageTokens:
    marker: str
    feature_token: str
    feature_token_id: int | None
    placeholder: str

class Image:
    @property
    def text(self) -> str: ...
    @property
    def num_tokens(self) -> int: ...

class OriginalPart:
    module: str
    num_rows: int

class ScalesVerdict(enum.Enum):
    RESCALED = ...
    UNCHANGED = ...
    OTHER_MODEL = ...

class ChannelScales:
    verdict: ScalesVerdict
    summary: str
    def save(self, file: str | os.PathLike[str]) -> None: ...

class SamplingParams:
    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    seed: int | None
    choice_index: int
    stop_token_ids: list[int]
    ignore_eos: bool
    logit_bias: dict[int, float]
    allowed_token_ids: list[int]
    logprobs: int | None
    prompt_logprobs: int | None
    bad_words: list[list[int]]
    logprob_token_ids: list[int]
    def __init__(self) -> None: ...

class SharedSampling:
    def __init__(self, params: SamplingParams) -> None: ...

class Request:
    prompt_token_ids: list[int]
    sampling: SamplingParams
    adapter: Adapter | None
    cache_salt: str
    classify: bool
    priority: int
    is_constrained: bool
    images: list[Image]
    image_token_id: int | None
    num_choices: int
    def __init__(self) -> None: ...
    def share_sampling(self, sampling: SharedSampling) -> None: ...

class FinishReason(enum.Enum):
    STOP = ...
    LENGTH = ...
    ABORT = ...
    ERROR = ...

class TokenLogprobs:
    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]
    chosen_logprobs: list[float]

class Output:
    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    prompt_logprobs: list[TokenLogprobs]
    num_cached_tokens: int
    finish_reason: FinishReason | None
    error: str
    label_logits: list[float]
    queued_seconds: float

class Engine:
    def __init__(self, options: EngineOptions) -> None: ...
    @property
    def info(self) -> EngineInfo: ...
    @property
    def output_fd(self) -> int: ...
    def load_adapter(
        self, folder: str | os.PathLike[str], scales: ChannelScales | None = None
    ) -> Adapter: ...
    def write_moved_adapter(
        self,
        folder: str | os.PathLike[str],
        scales: ChannelScales,
        out: str | os.PathLike[str],
        base_model_name: str,
    ) -> Adapter: ...
    def original_parts(self) -> list[OriginalPart]: ...
    def fit_channel_scales(self, original: str | os.PathLike[str]) -> ChannelScales: ...
    def load_channel_scales(self, file: str | os.PathLike[str]) -> ChannelScales: ...
    def prepare_image(
        self, width: int, height: int, rgb: Buffer, mm_processor_kwargs: str = ""
    ) -> Image: ...
    def submit(self, requests: Sequence[Request]) -> list[int]: ...
    def allow_tokens(self, request_id: int, mask: Buffer) -> None: ...
    def abort(self, request_id: int) -> None: ...
    def poll(self, timeout_seconds: float = 0.0) -> list[Output]: ...
    def stats(self) -> EngineStats: ...
    def failure(self) -> str | None: ...
    def reset_prefix_cache(self) -> None: ...
    def stop(self) -> None: ...

class Fault(enum.Enum):
    OTHER = ...
    MISSING_FILE = ...
    TRUNCATED_FILE = ...
    CORRUPT_FILE = ...
    INVALID_CONFIG = ...
    UNSUPPORTED = ...
    MISSING_TENSOR = ...
    EXTRA_TENSOR = ...
    CONFIG_MISMATCH = ...
    INVALID_TENSOR = ...
    NOT_FINITE = ...
    GPTQ_VERSION = ...

class Problem:
    fault: Fault
    subject: str
    message: str
    count: int

class FormatGroup:
    format: str
    modules: list[str]
    num_parameters: int

class SkippedTensors:
    reason: str
    names: list[str]

class AdapterFacts:
    problems: list[Problem]
    rank: int
    lora_modules: list[str]
    replaced_modules: list[str]
    is_untrained: bool
    invocation_tokens: list[int]
    warnings: list[str]

class LinearShape:
    name: str
    outputs: int
    inputs: int

class CheckpointFacts:
    problems: list[Problem]
    model_type: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: list[int]
    formats: list[FormatGroup]
    skipped: list[SkippedTensors]
    assumed: list[str]
    config_json: str
    stored_head: str
    head_equals_embedding: bool | None
    may_be_rescaled: bool
    is_awq: bool
    stored_bytes: int
    sequence_bytes: int
    available_bytes: int
    adapters: list[AdapterFacts]
    linears: list[LinearShape]
    gpu_name: str
    gpu_available_bytes: int

class PathAgreement:
    instruction_set: str
    errors: list[float]
    first_departure: int | None
    kl: float

class MachineLimits:
    instruction_set: str
    num_threads: int
    read_bytes: float
    int4: float
    int8: float
    float32: float
    gpu_name: str
    gpu_multiply_adds: float

class AttentionWork:
    window: int | None
    chunk: int | None
    multiply_adds: float
    cache_bytes: float

class TokenWork:
    int4: float
    int8: float
    float32: float
    weight_bytes: float
    expert_bytes: float
    adapter_bytes: float
    state_bytes: float
    attention: list[AttentionWork]

class ModelWork:
    unsampled: list[TokenWork]
    sampled: list[TokenWork]
    all_expert_bytes: float

def inspect_checkpoint(
    options: EngineOptions, adapters: Sequence[os.PathLike[str]], reads_values: bool
) -> CheckpointFacts: ...
def compare_paths(
    options: EngineOptions, tokens: Sequence[int], adapter: os.PathLike[str] | None = None
) -> PathAgreement: ...
def measure_limits(options: EngineOptions) -> MachineLimits: ...
def count_work(options: EngineOptions, adapters: Sequence[os.PathLike[str]]) -> ModelWork: ...
