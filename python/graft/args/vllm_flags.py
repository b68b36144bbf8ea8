"""The flags of vLLM 0.36 that graft has no code for, by what becomes of them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from graft.args.fields import NO_PLUG_INS, Options, no_effect, refused
from graft.errors import NO_WEIGHT_UPDATES

# In these lists `?` marks a switch, `+` a flag that takes a list, and `/` a short form.

# They tune how vLLM uses its hardware.
_IDLE = """
    additional_config aggregate_engine_logging? all2all_backend all2all_timeout_seconds
    allow_deprecated_quantization? anthropic_disabled_thinking_effort async_scheduling_depth
    attention_config/-ac cache_aware_admission_threshold cache_aware_admission_window code_revision
    cohere_format cohere_is_reasoning_model? cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds cpu_offload_params+ cudagraph_capture_sizes+
    data_parallel_coordinator_startup_timeout_seconds data_parallel_hybrid_lb?/-dph
    data_parallel_start_rank/-dpr dbo_decode_token_threshold
    dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
    dcp_q_replicate? disable_chunked_mm_input? disable_hybrid_kv_cache_manager?
    disable_nccl_for_dp_synchronization? distributed_timeout_seconds
    dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
    dp_supervisor_probe_timeout_s dp_sync_interval ec_manager_config elastic_ep_max_dp_size
    enable_batch_sharded_sampling? enable_cumem_allocator? enable_dbo? enable_ep_weight_filter?
    enable_eplb? enable_extensible_kv_cache? enable_flash_late_interaction?
    enable_flashinfer_autotune? enable_hc_sp? enable_log_deltas? enable_lora_embedding_modules?
    enable_mamba_cache_stochastic_rounding? enable_mamba_shared_prefix_checkpoint?
    enable_mixed_moe_lora_format? enable_nccl_comm_suspend? enable_offline_docs?
    enable_prefill_hold? enable_reasoning? enable_shm_tensor_arena? encoder_cache_size
    endpoint_plugin_stop_timeout engram_config eplb_config expert_placement_strategy
    fail_on_environ_validation? fault_tolerance_config gdn_prefill_backend ignore_patterns+
    ir_op_priority jit_monitor_mode jit_monitor_verbose? kda_decode_backend kda_prefill_backend
    kernel_config kv_cache_metrics_sample kv_offloading_backend kv_sharing_fast_prefill?
    linear_backend log_error_stack? long_prefill_token_threshold_adaptive? lora_split_k_reduction
    mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_philox_rounds mamba_config
    mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr master_port
    max_async_kv_loads_per_step max_expert_lora_rank max_long_partial_prefills max_lora_cls_labels
    max_num_inflight_kv_loads max_num_partial_prefills mm_device_do_normalize?
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_every_wrap? mm_encoder_fp8_scale_save_margin mm_hasher_algorithm
    mm_ipc_gpu_memory_gb mm_processor_device mm_shm_cache_buffer_name
    mm_shm_cache_max_object_size_mb mm_tensor_ipc model_impl model_loader_extra_config moe_backend
    monokernel? node_rank/-r offload_backend offload_num_in_group offload_params+
    offload_prefetch_step performance_mode pp_microbatch_min_tokens prefill_hold_max_wait
    prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval
    prefix_match_unit pt_load_map_location ray_workers_use_nsight? release_weight_page_cache?
    renderer_num_workers replayssm_buffer_len safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_reserve_full_isl?
    shuffle_safetensors_files? sleep_mode_backend sleep_mode_offload_cudagraph?
    sleep_preserve_parameter_names+ sparse_indexer_topk_backend specialize_active_lora?
    stream_interval swa_bounded_replay? trust_request_mm_kwargs? ubatch_size use_fp64_gumbel?
    use_replayssm? video_pruning_method video_pruning_rate watchdog_config watermark
"""

# They change no answer, but ask for something that will not happen.
_UNMET = {
    "graft shares a model only with --tensor-parallel-size and --hostfile.": """
        decode_context_parallel_size/-dcp enable_elastic_ep? nnodes/-n
        prefill_context_parallel_size/-pcp""",
    "graft starts every replica itself, behind one port. Name their machines in --hostfile.": """
        data_parallel_address/-dpa data_parallel_backend/-dpb
        data_parallel_multi_port_external_lb?/-dpm data_parallel_rpc_port/-dpp
        data_parallel_supervisor_port""",
    "Choose GPUs with CUDA_VISIBLE_DEVICES, and CPUs with VLLM_CPU_OMP_THREADS_BIND.": """
        device_ids numa_bind? numa_bind_cpus+ numa_bind_nodes+""",
    "The model and its cache stay on one device. Size the cache with --kv-cache-memory-bytes.": """
        kv_offloading_size num_gpu_blocks_override offload_group_size""",
    "Use --max-num-seqs, --max-num-batched-tokens and --max-open-sequences.": """
        max_num_active_seqs max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens""",
    "graft's limits on a request are fixed.": """
        h11_max_header_count h11_max_incomplete_event_size max_tokenize_tokens""",
    "graft logs to stderr, at the level of VLLM_LOGGING_LEVEL.": """
        enable_logging_iteration_details? log_level logging_config""",
    "graft reports only through its log, /metrics and a span for each request.": """
        collect_detailed_traces+ cudagraph_metrics? custom_histogram_buckets ec_events_config
        enable_layerwise_nvtx_tracing? enable_mfu_metrics? enable_mm_processor_stats?
        enable_per_request_metrics? kv_cache_metrics? kv_events_config
        per_request_spec_decode_metrics profiler_config show_hidden_metrics_for_version""",
    "graft lacks that feature.": """
        checkpoint_prepare_on_startup? enable_fault_tolerance? enable_mm_embeds?
        enable_prompt_token_ids? enable_scale_out? enable_ssl_refresh? enable_trace_replay?
        fingerprint_mode fingerprint_value grpc_port mm_encoder_fp8_scale_save_path
        mm_tensor_refs_config model_share_config sse_keep_alive_interval tool_server""",
    NO_WEIGHT_UPDATES: "weight_transfer_config",
}

_REFUSED = {
    NO_PLUG_INS: """
        io_processor_plugin model_class_overrides scheduler_cls worker_cls worker_extension_cls""",
    "Give the weights as the model, and their config with hf_config_path.": "model_weights",
    "It would change the replies, and graft lacks it. Leave it out.": """
        aux_output_config default_mm_loras diffusion_config/-dc ec_transfer_config
        enable_moe_shared_loras? enable_return_routed_experts? interleave_mm_strings?
        kv_cache_dtype_skip_layers+ masked_token_ids+ mm_encoder_only? quantization_config
        reasoning_config reasoning_effort_map return_sampling_mask? tokens_only? tool_strict_level
        watermark_config""",
}


def _fields(
    listed: str, make: Callable[..., Any], **rest: str
) -> Iterator[tuple[str, type, "dataclasses.Field[Any]"]]:
    for word in listed.split():
        name, _, short = word.partition("/")
        parse = bool if name.endswith("?") else str
        field = make(parse=parse, is_list=name.endswith("+"), short=short or None, **rest)
        yield name.rstrip("?+"), object, field


if TYPE_CHECKING:
    VllmFlags = Options
else:
    VllmFlags = dataclasses.make_dataclass(
        "VllmFlags",
        [
            *_fields(_IDLE, no_effect),
            *(one for why, all_ in _UNMET.items() for one in _fields(all_, no_effect, unmet=why)),
            *(one for why, all_ in _REFUSED.items() for one in _fields(all_, refused, refusal=why)),
        ],
        bases=(Options,),
        namespace={"__doc__": "vLLM's flags that graft ignores or refuses."},
        init=False,
        repr=False,
        eq=False,
        kw_only=True,
    )
