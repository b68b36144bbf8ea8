#include "engine/speculation/speculation.h"

#include <fmt/format.h>

#include <algorithm>
#include <new>

#include "base/text.h"
#include "engine/runner.h"
#include "engine/speculation/lookup_drafter.h"
#include "engine/speculation/network_drafter.h"

namespace graft {

Speculation::Speculation(const EngineOptions& options, const LoadedModel& target,
                         bool has_other_ranks, EngineInfo& info)
    : options_(options),
      target_(target),
      backend_(has_other_ranks ? target.unwrapped_backend() : target.backend()),
      info_(info),
      config_(read_speculative_config(options.speculative_config)) {}

void Speculation::give_up(const std::exception& cause) {
  draft_.reset();
  backend_.trim_memory();
  info_.warnings.push_back(without_speculation(cause.what()));
}

void Speculation::load(const MemoryFacts& facts, ThreadPool& pool) {
  std::ranges::copy(config_.warnings, std::back_inserter(info_.warnings));
  if (!config_.network) return;
  try {
    draft_.emplace(*config_.network, options_, target_, backend_, pool,
                   facts.available_bytes - std::min(facts.available_bytes, facts.weight_bytes));
  } catch (const Error& error) {
    return give_up(error);
  } catch (const std::bad_alloc& error) {
    return give_up(error);
  }
  const DraftShape& shape = draft_->network().shape();
  limits_ = {.enable_prefix_caching = options_.enable_prefix_caching,
             .max_pass_tokens = info_.max_num_batched_tokens,
             .max_length = std::min(shape.max_positions, config_.network->max_model_len),
             .tap_width = target_.modules().token_embedding().cols};
  // A step's rows, and those that wait: two of each sequence, and the lazy ones.
  const std::size_t length = options_.max_model_len.value_or(facts.max_positions);
  const std::size_t num_rows =
      std::min(product(facts.max_chunk_tokens), length * options_.max_num_seqs);
  limits_.num_tap_slots = static_cast<int>(
      num_rows + 2 * (std::min(product(options_.max_num_seqs), num_rows) + kLazyHeadRows));
}

// The network's groups follow the target's, and the two have equally many recurrent states.
MemoryFacts Speculation::with_network(MemoryFacts facts) const {
  const CacheCosts costs = draft_->cache_plan().costs(backend_);
  std::ranges::copy(costs.groups, std::back_inserter(facts.cache.groups));
  facts.cache.slot_bytes += costs.slot_bytes;
  facts.weight_bytes += draft_->size_bytes();
  // A pass runs between steps, in their memory. It may need that of the taps twice more, as they
  // are read and joined, and a second copy of the logits in the target's vocabulary.
  const std::size_t num_taps = draft_->network().shape().tap_depths.size();
  facts.step_bytes +=
      sizeof(float) * (product(3, num_taps, limits_.num_tap_slots, limits_.tap_width) +
                       product(std::min(kLogitRows, options_.max_num_seqs), info_.vocab_size));
  return facts;
}

MemoryPlan Speculation::plan(const MemoryFacts& facts, const Planner& planner) {
  if (!draft_) return planner(facts);
  MemoryPlan both;
  try {
    both = planner(with_network(facts));
  } catch (const OptionError& error) {
    give_up(error);
    return planner(facts);
  }
  limits_.cache = both.cache;
  auto& own_groups = limits_.cache.groups;
  own_groups.erase(own_groups.begin(), own_groups.begin() + std::ssize(facts.cache.groups));
  if (draft_->cache_plan().costs(backend_).slot_bytes == 0) limits_.cache.num_slots = 0;
  both.cache.groups.resize(facts.cache.groups.size());
  if (facts.cache.slot_bytes == 0) both.cache.num_slots = 0;
  info_.notes.push_back(fmt::format(
      "Drafts of up to {} tokens come from {}, whose weights take {}.",
      config_.network->num_speculative_tokens, draft_->name(), format_bytes(draft_->size_bytes())));
  return both;
}

std::unique_ptr<Drafter> Speculation::make_drafter() const {
  const int rows_per_weight_read = backend_.traits().rows_per_weight_read;
  if (config_.lookup) return std::make_unique<LookupDrafter>(*config_.lookup, rows_per_weight_read);
  if (!draft_) return nullptr;
  const NetworkSettings& settings = *config_.network;
  const DraftNetwork& network = draft_->network();
  auto runner = std::make_unique<DraftRunner>(
      network, draft_->cache_plan(), backend_,
      DraftSampler(backend_, network.shape().token_of_logit, info_.vocab_size, settings.is_greedy),
      limits_);
  std::optional<DraftPolicy> policy;
  if (settings.is_adaptive) {
    policy.emplace(settings.num_speculative_tokens, draft_->size_ratio(), rows_per_weight_read);
  }
  return std::make_unique<NetworkDrafter>(std::move(runner), std::move(policy),
                                          settings.num_speculative_tokens);
}

}  // namespace graft
