#include "engine/memory_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "backend/operands.h"
#include "base/text.h"

namespace graft {
namespace {

constexpr std::size_t kMaxBlocks = std::numeric_limits<int>::max() / kBlockSize;

std::string describe(const MemoryFacts& facts) {
  return fmt::format("of {} of free memory, the weights take {} and a step up to {}",
                     format_bytes(facts.available_bytes), format_bytes(facts.weight_bytes),
                     format_bytes(facts.step_bytes));
}

std::size_t choose_num_blocks(const EngineOptions& options, const MemoryFacts& facts,
                              std::size_t blocks_per_sequence) {
  const std::size_t spare_bytes =
      facts.available_bytes -
      std::min(facts.available_bytes, facts.weight_bytes + facts.step_bytes);
  if (const auto asked = options.kv_cache_memory_bytes) {
    if (*asked <= spare_bytes) return *asked / facts.block_bytes;
    throw OptionError(
        fmt::format("--kv-cache-memory-bytes is {}, but only {} is left: {}. Lower it.",
                    format_bytes(*asked), format_bytes(spare_bytes), describe(facts)));
  }
  const std::size_t spare_blocks = spare_bytes / facts.block_bytes;
  const std::size_t usual = std::min(spare_blocks / 2, blocks_per_sequence * options.max_num_seqs);
  // Only a length that the user asked for is worth crowding the rest of the process.
  if (!options.max_model_len) return usual;
  return std::max(usual, std::min(blocks_per_sequence, spare_blocks / 10 * 9));
}

}  // namespace

MemoryPlan plan_memory(const EngineOptions& options, const MemoryFacts& facts) {
  const int length = options.max_model_len.value_or(facts.max_positions);
  if (length > facts.max_positions) {
    throw OptionError(fmt::format(
        "--max-model-len is {}, but the model's config allows {} positions. Lower it, or give the "
        "config RoPE scaling that reaches further.",
        length, facts.max_positions));
  }
  const auto needed = static_cast<std::size_t>(ceil_div(length, kBlockSize));
  const std::size_t num_blocks = std::min(choose_num_blocks(options, facts, needed), kMaxBlocks);
  MemoryPlan plan{length, static_cast<int>(num_blocks)};
  if (num_blocks >= needed) return plan;

  plan.max_model_len = plan.num_blocks * kBlockSize;
  const std::string shortage = fmt::format(
      "One sequence of {} tokens needs {} of KV cache, but the cache has {}, enough for {} ({}).",
      length, format_bytes(needed * facts.block_bytes),
      format_bytes(num_blocks * facts.block_bytes), plan.max_model_len, describe(facts));
  if (options.max_model_len || num_blocks == 0) {
    throw OptionError(shortage +
                      " Lower --max-model-len or --max-num-batched-tokens, or give the "
                      "process or --kv-cache-memory-bytes more memory.");
  }
  plan.warning =
      shortage + " That is now the maximum length; set --max-model-len to choose another.";
  return plan;
}

}  // namespace graft
