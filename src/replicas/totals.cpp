#include "replicas/totals.h"

#include <fmt/format.h>

#include <algorithm>

namespace graft {
namespace {

void add_new_lines(std::vector<std::string>& all, const std::vector<std::string>& lines,
                   std::size_t replica) {
  for (const std::string& line : lines) {
    if (std::ranges::count(all, line) == 0) {
      all.push_back(fmt::format("Replica {}: {}", replica, line));
    }
  }
}

}  // namespace

EngineInfo total_info(const Replicas& replicas) {
  EngineInfo total = replicas.front().core->info();
  for (std::size_t replica = 1; replica < replicas.size(); ++replica) {
    const EngineInfo& one = replicas[replica].core->info();
    total.num_threads += one.num_threads;
    total.weight_bytes += one.weight_bytes;
    total.kv_cache_bytes += one.kv_cache_bytes;
    total.num_blocks += one.num_blocks;
    total.max_model_len = std::min(total.max_model_len, one.max_model_len);
    total.lora_memory_bytes = std::min(total.lora_memory_bytes, one.lora_memory_bytes);
    add_new_lines(total.notes, one.notes, replica);
    add_new_lines(total.warnings, one.warnings, replica);
  }
  total.num_replicas = static_cast<int>(replicas.size());
  return total;
}

void add_stats(EngineStats& total, const EngineStats& one, bool is_up) {
  if (is_up) {
    total.num_running += one.num_running;
    total.num_waiting += one.num_waiting;
    total.num_used_blocks += one.num_used_blocks;
    total.step_seconds_so_far = std::max(total.step_seconds_so_far, one.step_seconds_so_far);
  }
  for (const auto count : {&EngineStats::num_steps, &EngineStats::num_computed_tokens,
                           &EngineStats::num_generated_tokens, &EngineStats::num_preemptions,
                           &EngineStats::num_prefix_queries, &EngineStats::num_prefix_hits,
                           &EngineStats::num_gathers, &EngineStats::num_gathered_bytes,
                           &EngineStats::num_drafts, &EngineStats::num_draft_tokens}) {
    total.*count += one.*count;
  }
  std::vector<std::uint64_t>& accepted = total.num_accepted_tokens_per_position;
  accepted.resize(std::max(accepted.size(), one.num_accepted_tokens_per_position.size()));
  for (std::size_t i = 0; i < one.num_accepted_tokens_per_position.size(); ++i) {
    accepted[i] += one.num_accepted_tokens_per_position[i];
  }
}

}  // namespace graft
