#include "engine/options.h"

#include <fmt/format.h>

#include <limits>

#include "backend/cpu/instruction_sets.h"
#include "base/text.h"
#include "engine/pooling/purpose.h"
#include "engine/speculation/speculative_config.h"
#include "lora/load_adapter.h"

namespace graft {
namespace {

void require_count(std::string_view flag, std::optional<int> value, int least,
                   int most = std::numeric_limits<int>::max()) {
  if (!value || (*value >= least && *value <= most)) return;
  const bool is_low = *value < least;
  throw OptionError(fmt::format("--{} must be at {} {}, but is {}.", flag,
                                is_low ? "least" : "most", is_low ? least : most, *value));
}

void require_seconds(std::string_view flag, double value) {
  if (value > 0) return;
  throw OptionError(fmt::format("--{} must be above 0, but is {}.", flag, value));
}

}  // namespace

void check_options(const EngineOptions& options) {
  require_count("max-model-len", options.max_model_len, 2);
  require_count("max-num-seqs", options.max_num_seqs, 1);
  require_count("max-num-batched-tokens", options.max_num_batched_tokens, 1);
  require_count("long-prefill-token-threshold", options.long_prefill_token_threshold, 0);
  require_count("max-loras", options.max_loras, 1);
  require_count("max-lora-rank", options.max_lora_rank, 1);
  require_count("num-threads", options.num_threads, 1, 1024);
  require_count("tensor-parallel-size", options.tensor_parallel_size, 1, 256);
  require_count("data-parallel-size", options.data_parallel_size, 1);
  require_seconds("replica-silence-seconds", options.replica_silence_seconds);
  require_seconds("replica-step-seconds", options.replica_step_seconds);
  wants_reference_backend(options);
  check_runner(options);
  kv_type_of(options);
  wants_priorities(options);
  logprobs_mode_of(options);
  read_speculative_config(options.speculative_config);
  check_expert_layout(options.expert_lora_layout);
  cpu::choose_kernels(options.instruction_set);
}

bool wants_reference_backend(const EngineOptions& options) {
  const std::string& name = options.dtype;
  if (name == "float32" || name == "float") return true;
  if (name == "auto" || name == "half" || name == "float16" || name == "bfloat16") return false;
  throw OptionError(fmt::format(
      "--dtype is '{}'. Use auto, half, float16 or bfloat16, or float32 for the reference backend.",
      printable(name)));
}

KvType kv_type_of(const EngineOptions& options) {
  const std::string& name = options.kv_cache_dtype;
  if (name == "auto" || name == "float16" || name == "bfloat16") return KvType::kAuto;
  if (name == "fp8" || name == "fp8_e4m3") return KvType::kFp8E4M3;
  if (name == "fp8_e5m2") return KvType::kFp8E5M2;
  if (name == "int8" || name == "int8_per_token_head") return KvType::kInt8;
  throw OptionError(fmt::format(
      "--kv-cache-dtype is '{}'. Use auto, fp8, fp8_e4m3, fp8_e5m2 or int8_per_token_head.",
      printable(name)));
}

bool wants_priorities(const EngineOptions& options) {
  const std::string& name = options.scheduling_policy;
  if (name == "fcfs" || name == "priority") return name == "priority";
  throw OptionError(
      fmt::format("--scheduling-policy is '{}'. Use fcfs or priority.", printable(name)));
}

LogprobsMode logprobs_mode_of(const EngineOptions& options) {
  const std::string& name = options.logprobs_mode;
  if (name == "raw_logprobs" || name == "raw_logits" || name == "processed_logprobs" ||
      name == "processed_logits") {
    return {name.starts_with("processed"), name.ends_with("logits")};
  }
  throw OptionError(
      fmt::format("--logprobs-mode is '{}'. Use raw_logprobs, raw_logits, processed_logprobs or "
                  "processed_logits.",
                  printable(name)));
}

int num_threads_of(const EngineOptions& options, const ProcessLimits& limits) {
  return options.num_threads.value_or(limits.num_compute_threads());
}

int step_tokens_of(const EngineOptions& options, const Backend& backend) {
  const bool is_default = options.max_num_batched_tokens == EngineOptions().max_num_batched_tokens;
  return is_default && options.device_sets_batched_tokens ? backend.traits().step_tokens
                                                          : options.max_num_batched_tokens;
}

}  // namespace graft
