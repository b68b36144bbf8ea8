// The engine's options: GRAFT_OPTION(type, name, default, help).
//
// This table is their only declaration. It generates the members of EngineOptions, the Python
// binding and its type stub, the message that configures tensor-parallel ranks, and the help of
// each flag. Append new rows at the end, because C++ callers initialize the members in order.

GRAFT_OPTION(std::filesystem::path, model, {},
             "A Hugging Face model folder (config.json and safetensors files), or a GGUF file.")
// The tuned kernels keep weights in their stored type, whichever 16-bit type is named.
GRAFT_OPTION(std::string, dtype, "auto",
             "auto, half, float16 and bfloat16 select the tuned kernels. float32 selects the "
             "plain reference kernels.")
// Naming the checkpoint's own method is allowed. Naming a different one is an error.
GRAFT_OPTION(std::string, quantization, {},
             "int4, int8, fp8 or bitsandbytes quantizes plain weights at load. A quantized "
             "checkpoint is detected without it.")
GRAFT_OPTION(std::string, kv_cache_dtype, "auto",
             "auto (16 bits; 32 with --dtype float32), fp8, fp8_e4m3, fp8_e5m2 or "
             "int8_per_token_head.")
GRAFT_OPTION(bool, int8_rounding, true,
             "Let a quantized model round activations, and a 16-bit head, to int8, and let a model that only pools multiply in int16.")
GRAFT_OPTION(std::optional<int>, max_model_len, {},
             "Most tokens of prompt plus output. Default: the model's limit, or as much of it as "
             "the KV cache holds.")
GRAFT_OPTION(int, max_num_seqs, 128, "Most sequences in one step.")
// Larger steps gain nothing on a CPU, because their activations no longer fit its caches.
GRAFT_OPTION(int, max_num_batched_tokens, 256,
             "Most tokens in one step. Default: 256, or 2048 on a GPU.")
GRAFT_OPTION(std::optional<int>, max_loras, {},
             "Most different adapters in one step. Default: no limit.")
GRAFT_OPTION(std::optional<int>, max_lora_rank, {},
             "Highest rank of an adapter. Default: no limit.")
GRAFT_OPTION(bool, enable_prefix_caching, true, "Reuse the KV cache of earlier prompts.")
GRAFT_OPTION(std::optional<std::size_t>, kv_cache_memory_bytes, {},
             "Size of the KV cache of each rank. Default: sized from the free memory.")
GRAFT_OPTION(std::optional<int>, num_threads, {},
             "Compute threads of each rank. Default: one for each core that the process may use.")
GRAFT_OPTION(std::string, instruction_set, {},
             "portable, avx2, avx_vnni, skylake, avx512, avx512_bf16, amx_int8, amx_bf16, "
             "neon_dotprod or neon_i8mm. Default: GRAFT_ISA, or the best that the CPU has.")
GRAFT_OPTION(std::uint64_t, seed, 0, "Seed for requests that bring none.")
GRAFT_OPTION(std::string, scheduling_policy, "fcfs",
             "priority serves requests with a lower `priority` first.")
// Raw values reflect only a constraint's mask. Prompt logprobs are never processed.
GRAFT_OPTION(std::string, logprobs_mode, "raw_logprobs",
             "Report logprobs or logits, from before (raw) or after (processed) the sampling "
             "parameters apply.")
GRAFT_OPTION(std::string, hf_overrides, {},
             "A JSON object whose entries replace those of config.json. Nested configs such as "
             "text_config are merged.")
GRAFT_OPTION(bool, allow_long_max_model_len, false,
             "Let max_model_len exceed the positions that the config allows.")
GRAFT_OPTION(bool, language_model_only, false, "Skip the vision tower, and refuse images.")
GRAFT_OPTION(std::string, mm_processor_kwargs, {},
             "A JSON object whose entries replace the image processor's settings.")
GRAFT_OPTION(std::string, expert_lora_layout, {},
             "How adapters store fused experts, where their files do not show it.")
GRAFT_OPTION(int, tensor_parallel_size, 1, "Processes (ranks) that share the model, through MPI.")
GRAFT_OPTION(std::filesystem::path, hostfile, {},
             "Open MPI's list of machines for the ranks, with this one first. Default: all run "
             "here.")
GRAFT_OPTION(std::filesystem::path, rank_program, {},
             "The program that each rank runs. Default: graft-rank, from the PATH.")
GRAFT_OPTION(std::string, speculative_config, {},
             "A JSON object such as {\"method\": \"ngram\"}, which turns on speculative decoding. "
             "It changes no output.")
// "auto" takes the CPU if instruction_set is named. An unknown name takes the CPU with a warning.
// "cpu" never loads NVIDIA's driver.
GRAFT_OPTION(std::string, device, "auto",
             "auto takes a GPU that passes the self-test and holds the model, else the CPU. cuda "
             "and cuda:N warn if they fall back to the CPU. GRAFT_DEVICE overrides it.")
GRAFT_OPTION(double, gpu_memory_utilization, 0.9,
             "Share of a GPU's memory that graft may take, unless the KV cache's size is given.")
GRAFT_OPTION(bool, enforce_eager, false, "Build no CUDA graphs. It changes no output.")
// The engine only reserves it on a GPU. The Python package also evicts adapters to stay within it.
GRAFT_OPTION(std::optional<std::size_t>, lora_memory_bytes, {},
             "Memory for adapters. Default: 2 GiB, or less on a small GPU.")
GRAFT_OPTION(bool, device_sets_batched_tokens, true,
             "Let a GPU replace a max_num_batched_tokens of 256 by 2048. Turn it off for steps of "
             "exactly 256 tokens.")
GRAFT_OPTION(int, long_prefill_token_threshold, 0,
             "Most tokens of one prompt in a step, or 0 for no limit. It changes no output.")
GRAFT_OPTION(std::filesystem::path, hf_config_path, {},
             "A config.json, or its folder, to use in place of the model's own or of a GGUF "
             "file's metadata.")
GRAFT_OPTION(std::filesystem::path, mmproj, {},
             "The projector file that lets a GGUF model take images.")
GRAFT_OPTION(std::string, load_format, "auto",
             "mistral reads consolidated.safetensors where a folder has Hugging Face's weights "
             "too.")
GRAFT_OPTION(std::string, config_format, "auto",
             "mistral reads params.json where a folder has config.json too.")
GRAFT_OPTION(std::string, runner, "auto",
             "generate, or pooling for embeddings and scores. auto goes by the checkpoint.")
GRAFT_OPTION(std::string, convert, "auto",
             "embed or classify serves a model for that task, whatever it was saved for. none "
             "never does.")
GRAFT_OPTION(std::string, pooler_config, {},
             "A JSON object such as {\"pooling_type\": \"MEAN\"}, which overrides how the "
             "checkpoint pools.")
// The engine starts with as many as can run, and warns of the rest.
GRAFT_OPTION(int, data_parallel_size, 1,
             "Replicas of the model, each an MPI job with its own cores or GPUs. It changes no "
             "output.")
GRAFT_OPTION(double, replica_silence_seconds, 10.0,
             "How long a replica may be silent before its requests move to the others.")
GRAFT_OPTION(double, replica_step_seconds, 240.0,
             "How long one step may take before its replica is given up, unless that is the last.")
GRAFT_OPTION(bool, bf16_rounding, true,
             "Let a CPU with BF16 instructions round the inputs of BF16 weights to BF16. Turn it "
             "off to get the same bits on every CPU.")
