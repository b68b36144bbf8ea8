#include "engine/loading/memory_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "engine/loading/device_choice.h"

namespace graft {
namespace {

constexpr std::size_t kMaxBlocks = std::numeric_limits<int>::max() / kBlockSize;
constexpr std::size_t kDefaultAdapterBytes = std::size_t{2} << 30;
constexpr std::size_t kMaxReserveBytes = std::size_t{512} << 20;
// A GPU is refused if its cache would shorten the default max_model_len to less than this.
constexpr int kLeastDefaultLength = 2048;

std::size_t left_of(std::size_t bytes, std::size_t taken) { return bytes - std::min(bytes, taken); }

std::string describe(const MemoryFacts& facts) {
  return fmt::format("of {} of free memory, the weights take {} and a step up to {}",
                     format_bytes(facts.available_bytes), format_bytes(facts.weight_bytes),
                     format_bytes(facts.step_bytes));
}

std::size_t choose_budget(const EngineOptions& options, const MemoryFacts& facts,
                          std::size_t sequence_bytes) {
  const std::size_t spare = left_of(facts.available_bytes, facts.weight_bytes + facts.step_bytes);
  if (const auto asked = options.kv_cache_memory_bytes) {
    if (*asked <= spare) return *asked;
    throw OptionError(
        fmt::format("--kv-cache-memory-bytes is {}, but only {} is left: {}. Lower it.",
                    format_bytes(*asked), format_bytes(spare), describe(facts)));
  }
  // Take more than half of the spare memory only to fit an explicit --max-model-len.
  if (!options.max_model_len) return spare / 2;
  return std::max(spare / 2, std::min(sequence_bytes, spare / 10 * 9));
}

std::size_t fewest_slots(const EngineOptions& options) {
  return options.enable_prefix_caching ? 2 : 1;
}

int count_slots(const EngineOptions& options, const MemoryFacts& facts, std::size_t budget) {
  if (facts.cache.slot_bytes == 0) return 0;
  std::size_t most = options.enable_prefix_caching ? product(2, options.max_num_seqs) + 16
                                                   : product(options.max_num_seqs);
  if (!options.speculative_config.empty()) most += 8;  // each token of a draft takes one
  return static_cast<int>(std::clamp(budget / facts.cache.slot_bytes, fewest_slots(options),
                                     std::min(most, kMaxBlocks)));
}

// The longest sequence that fits `budget`: a multiple of the block size, below `too_long`.
int longest_within(const MemoryFacts& facts, std::size_t budget, int too_long) {
  int fits = 0;
  for (int over = ceil_div(too_long, kBlockSize); over - fits > 1;) {
    const int middle = (fits + over) / 2;
    const auto bytes = facts.cache.max_held_bytes(middle * kBlockSize, facts.max_chunk_tokens);
    (bytes <= budget ? fits : over) = middle;
  }
  return fits * kBlockSize;
}

// Divides `budget` among the groups. Short sequences need equally many blocks of every group, while
// long ones mostly need the groups with the widest attention window. After one sequence of `length`
// is covered, half of the rest is divided as for long sequences and half as for short.
std::vector<CacheSize::Group> share_blocks(const MemoryFacts& facts, std::size_t budget, int length,
                                           std::size_t most_blocks) {
  if (facts.cache.groups.empty()) return {};
  const std::size_t sequence_bytes = facts.cache.max_held_bytes(length, facts.max_chunk_tokens);
  const std::size_t num_long = 1 + (budget - sequence_bytes) / 2 / sequence_bytes;
  const std::size_t num_even = (budget - num_long * sequence_bytes) /
                               facts.cache.max_held_bytes(kBlockSize, facts.max_chunk_tokens);
  std::vector<CacheSize::Group> groups;
  for (const CacheCosts::Group& group : facts.cache.groups) {
    const std::size_t count =
        num_long * max_held_blocks(group.attention_window, length, facts.max_chunk_tokens) +
        num_even;
    groups.push_back(
        {group.attention_window, static_cast<int>(std::min({count, most_blocks, kMaxBlocks}))});
  }
  return groups;
}

std::optional<std::string> check_model_length(const EngineOptions& options, int max_positions) {
  if (options.max_model_len.value_or(0) <= max_positions) return std::nullopt;
  const std::string problem =
      fmt::format("--max-model-len is {}, but the model's config allows {} positions.",
                  *options.max_model_len, max_positions);
  if (options.allow_long_max_model_len) return problem + " Output beyond those may be nonsense.";
  throw OptionError(problem +
                    " Lower it, give the config RoPE scaling that reaches further, or set "
                    "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go on regardless.");
}

// The smallest usable cache: one sequence of the full length, with its slots.
std::size_t one_sequence_bytes(const EngineOptions& options, const MemoryFacts& facts) {
  const int length = options.max_model_len.value_or(facts.max_positions);
  return facts.cache.max_held_bytes(length, facts.max_chunk_tokens) +
         fewest_slots(options) * facts.cache.slot_bytes;
}

// Fills a plan's cache from `budget`. If one full sequence does not fit, it shortens max_model_len,
// perhaps to 0, and returns a sentence with the figures, which ends in `circumstances`.
std::optional<std::string> size_cache(const EngineOptions& options, const MemoryFacts& facts,
                                      std::size_t budget, const std::string& circumstances,
                                      MemoryPlan& plan) {
  const int length = plan.max_model_len;
  const std::size_t needed = facts.cache.max_held_bytes(length, facts.max_chunk_tokens);

  // An explicit --max-model-len takes priority over state slots, which limit the number of
  // sequences. The default length does not.
  const int num_slots = plan.cache.num_slots = count_slots(
      options, facts, std::min(budget / 2, left_of(budget, options.max_model_len ? needed : 0)));
  if (num_slots > 0) {
    const int num_snapshots = options.enable_prefix_caching ? ceil_div(num_slots, 4) : 0;
    plan.max_num_seqs = std::min(options.max_num_seqs, num_slots - num_snapshots);
  }
  plan.cache_bytes = num_slots * facts.cache.slot_bytes;
  const std::size_t block_budget = left_of(budget, plan.cache_bytes);

  std::optional<std::string> shortage;
  if (needed + plan.cache_bytes > budget) {
    plan.max_model_len =
        plan.cache_bytes > budget ? 0 : longest_within(facts, block_budget, length);
    shortage = fmt::format(
        "One sequence of {} tokens needs {} of KV cache, but the cache has {}, enough for {} ({}).",
        length, format_bytes(needed + plan.cache_bytes), format_bytes(budget), plan.max_model_len,
        circumstances);
    plan.warning =
        *shortage + " That is now the maximum length; set --max-model-len to choose another.";
    if (plan.max_model_len == 0) return shortage;
  }

  const std::size_t most_blocks = options.kv_cache_memory_bytes
                                      ? kMaxBlocks
                                      : product(options.max_num_seqs, ceil_div(length, kBlockSize));
  plan.cache.groups = share_blocks(facts, block_budget, plan.max_model_len, most_blocks);
  for (std::size_t i = 0; i < plan.cache.groups.size(); ++i) {
    plan.cache_bytes += plan.cache.groups[i].num_blocks * facts.cache.groups[i].block_bytes;
  }
  return shortage;
}

MemoryPlan begin_plan(const EngineOptions& options, const MemoryFacts& facts) {
  return {.max_model_len = options.max_model_len.value_or(facts.max_positions),
          .max_num_seqs = options.max_num_seqs,
          .cache = {.max_chunk_tokens = facts.max_chunk_tokens},
          .warning = check_model_length(options, facts.max_positions)};
}

// The adapter pool's part of the `spare` bytes that it shares with the cache. An explicit cache
// size or --max-model-len takes priority over the pool's default size.
std::size_t choose_adapter_bytes(const EngineOptions& options, const MemoryFacts& facts,
                                 std::size_t spare) {
  if (options.lora_memory_bytes) return *options.lora_memory_bytes;
  const std::size_t asked_of_cache = options.kv_cache_memory_bytes.value_or(
      options.max_model_len ? one_sequence_bytes(options, facts) : 0);
  return std::min({kDefaultAdapterBytes, spare / 4, left_of(spare, asked_of_cache)});
}

}  // namespace

MemoryPlan plan_memory(const EngineOptions& options, const MemoryFacts& facts) {
  MemoryPlan plan = begin_plan(options, facts);
  const std::size_t budget = choose_budget(options, facts, one_sequence_bytes(options, facts));
  const auto shortage = size_cache(options, facts, budget, describe(facts), plan);
  if (shortage && (options.max_model_len || plan.max_model_len == 0)) {
    throw OptionError(*shortage +
                      " Lower --max-model-len or --max-num-batched-tokens, or give the "
                      "process or --kv-cache-memory-bytes more memory.");
  }
  return plan;
}

std::size_t gpu_budget_bytes(const EngineOptions& options, const DeviceMemory& memory,
                             int num_sharers) {
  if (options.kv_cache_memory_bytes) {
    return std::min(memory.free_bytes, memory.total_bytes / num_sharers);
  }
  const double share = options.gpu_memory_utilization;
  if (std::isnan(share) || share <= 0 || share > 1) {
    throw gpu_refusal(
        fmt::format("--gpu-memory-utilization is {}, but must be above 0 and at most 1.", share));
  }
  const double whole = static_cast<double>(memory.total_bytes) / num_sharers;
  const auto budget = static_cast<std::size_t>(share * whole);
  if (budget <= memory.free_bytes) return budget;
  throw gpu_refusal(fmt::format(
      "--gpu-memory-utilization {} asks for {} of the GPU's {}, but only {} is free. Lower it to "
      "{:.2f} or less, or stop other programs on the GPU.",
      share, format_bytes(budget), format_bytes(memory.total_bytes),
      format_bytes(memory.free_bytes),
      std::floor(100 * static_cast<double>(memory.free_bytes) / whole) / 100));
}

MemoryPlan plan_gpu_memory(const EngineOptions& options, const MemoryFacts& facts) {
  MemoryPlan plan = begin_plan(options, facts);
  plan.reserve_bytes = std::min(kMaxReserveBytes, facts.available_bytes / 16);
  const std::size_t spare =
      left_of(facts.available_bytes, facts.weight_bytes + facts.step_bytes + plan.reserve_bytes);
  plan.adapter_bytes = choose_adapter_bytes(options, facts, spare);
  const std::size_t left = left_of(spare, plan.adapter_bytes);
  const std::string circumstances = fmt::format(
      "of the {} that graft may take on the GPU, the weights take {}, a step {}, adapters {} and a "
      "reserve {}",
      format_bytes(facts.available_bytes), format_bytes(facts.weight_bytes),
      format_bytes(facts.step_bytes), format_bytes(plan.adapter_bytes),
      format_bytes(plan.reserve_bytes));

  const std::size_t budget = options.kv_cache_memory_bytes.value_or(left);
  if (budget > left) {
    throw gpu_refusal(
        fmt::format("--kv-cache-memory-bytes is {}, but only {} is left: {}. Lower it.",
                    format_bytes(budget), format_bytes(left), circumstances));
  }
  const auto shortage = size_cache(options, facts, budget, circumstances, plan);
  const int least_length = options.kv_cache_memory_bytes ? 1 : kLeastDefaultLength;
  if (shortage && (options.max_model_len || plan.max_model_len < least_length)) {
    throw gpu_refusal(fmt::format(
        "{} Lower --max-model-len, --max-num-batched-tokens or --lora-memory-bytes, raise {}, or "
        "spread the model over several GPUs with --tensor-parallel-size.",
        *shortage,
        options.kv_cache_memory_bytes ? "--kv-cache-memory-bytes" : "--gpu-memory-utilization"));
  }
  // What the cache cannot use goes back to the adapter pool, unless its size was given.
  if (!options.lora_memory_bytes) {
    plan.adapter_bytes = std::min(kDefaultAdapterBytes, spare - plan.cache_bytes);
  }
  return plan;
}

}  // namespace graft
