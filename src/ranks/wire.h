#pragma once

#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/memory.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/vector.hpp>
#include <concepts>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>

#include "graft/engine.h"

// How values travel between the processes of one build.

// Sends every member of an aggregate. A list of another length than the type's does not compile.
#define GRAFT_MEMBERS(Type, ...)                  \
  template <class Archive>                        \
  void serialize(Archive& archive, Type& value) { \
    auto& [__VA_ARGS__] = value;                  \
    archive(__VA_ARGS__);                         \
  }

namespace cereal {

// Templates, since a string would convert to a path.
template <class Archive, std::same_as<std::filesystem::path> Path>
void save(Archive& archive, const Path& path) {
  archive(path.native());
}

template <class Archive, std::same_as<std::filesystem::path> Path>
void load(Archive& archive, Path& path) {
  std::string text;
  archive(text);
  path = text;
}

}  // namespace cereal

namespace graft {

template <class... Values>
std::string pack(const Values&... values) {
  std::ostringstream stream;
  cereal::BinaryOutputArchive{stream}(values...);
  return std::move(stream).str();
}

// Reads back what pack() wrote, in order.
class Unpacker {
 public:
  explicit Unpacker(std::string bytes) : stream_(std::move(bytes)), archive_(stream_) {}

  template <class Value>
  Value next() {
    Value value{};
    archive_(value);
    return value;
  }

 private:
  std::istringstream stream_;
  cereal::BinaryInputArchive archive_;
};

GRAFT_MEMBERS(EngineOptions, model, dtype, quantization, kv_cache_dtype, int8_rounding,
              max_model_len, max_num_seqs, max_num_batched_tokens, max_loras, max_lora_rank,
              enable_prefix_caching, kv_cache_memory_bytes, num_threads, instruction_set, seed,
              scheduling_policy, logprobs_mode, hf_overrides, allow_long_max_model_len,
              language_model_only, mm_processor_kwargs, expert_lora_layout, tensor_parallel_size,
              hostfile, rank_program, speculative_config, device, gpu_memory_utilization,
              enforce_eager, lora_memory_bytes, device_sets_batched_tokens,
              long_prefill_token_threshold)
GRAFT_MEMBERS(ImageTokens, marker, feature_token, feature_token_id, placeholder)
GRAFT_MEMBERS(ImageInfo, text, num_tokens)
GRAFT_MEMBERS(ChannelScales, verdict, summary, checkpoint, by_module)

}  // namespace graft
