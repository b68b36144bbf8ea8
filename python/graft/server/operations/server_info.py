"""The body of GET /server_info."""

import os
import platform

from graft._core import __version__
from graft.base.files import Json
from graft.runtime.model import Model
from graft.server.context import Context

# The rank that vLLM's clients read where graft has no limit. It is the largest that vLLM has.
_ANY_RANK = 512


def describe_server(context: Context) -> Json:
    """`vllm_config` holds the sections of vLLM's config that trainers read, and each flag."""
    model, args, info = context.model, context.args, context.model.engine.info
    return {
        "vllm_config": _sections(context) | model.args.shown() | args.shown(),
        "vllm_env": {
            "VLLM_SERVER_DEV_MODE": args.dev_mode,
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": args.allow_runtime_lora_updating,
        },
        "system_env": {
            "graft_version": __version__,
            "python_version": platform.python_version(),
            "device": info.gpu_name or info.device,
            "kernels": info.instruction_set,
        },
    }


def _sections(context: Context) -> Json:
    model = context.model
    info, options = model.engine.info, model.args.engine_options(model.folder)
    return {
        "model_config": {
            "model": os.fspath(model.args.model),
            "served_model_name": context.args.served_model_names[0],
            "dtype": "torch.float32",  # of the activations between ops, whatever is stored
            "quantization": model.args.quantization,  # the flag, not the checkpoint's method
            "max_model_len": info.max_model_len,
            "max_logprobs": model.args.max_logprobs,
            "logprobs_mode": options.logprobs_mode,
            "seed": options.seed,
            "return_sampling_mask": False,
        },
        "cache_config": {
            "block_size": info.block_size,
            "num_gpu_blocks": info.num_blocks,
            "cache_dtype": options.kv_cache_dtype,
            "enable_prefix_caching": options.enable_prefix_caching,
            "kv_cache_memory_bytes": info.kv_cache_bytes,
        },
        "parallel_config": {
            "tensor_parallel_size": options.tensor_parallel_size,
            "pipeline_parallel_size": 1,
            "data_parallel_size": info.num_replicas,
            "world_size": options.tensor_parallel_size,
        },
        "scheduler_config": {
            "max_num_seqs": options.max_num_seqs,
            "max_num_batched_tokens": info.max_num_batched_tokens,
            "policy": options.scheduling_policy,
        },
        "lora_config": _lora_config(model, options.max_num_seqs),
        "weight_transfer_config": None,
    }


def _lora_config(model: Model, max_num_seqs: int) -> Json | None:
    args = model.args
    if args.enable_lora is False:
        return None
    at_once = args.max_loras or max_num_seqs
    return {
        "max_lora_rank": args.max_lora_rank or _ANY_RANK,
        "max_loras": min(at_once, args.max_cpu_loras or at_once),
        "max_cpu_loras": args.max_cpu_loras,
    }
