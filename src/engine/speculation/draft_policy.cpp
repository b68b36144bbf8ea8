#include "engine/speculation/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace graft {
namespace {

constexpr double kLeastSpeedup = 1.02;  // a smaller one is within the noise of the estimates
constexpr int kLeastPlainSamples = 3;
constexpr int kMostPlainSamples = 5;
constexpr int kStepsBetweenPlainSamples = 24;
constexpr int kProbeSteps = 8;
constexpr int kStepsBetweenProbes = 64;
// The limits of the balance, in plain steps.
constexpr double kMostCredit = 64;
constexpr double kMostDebt = 16;
constexpr double kCostWindow = 16;
constexpr double kAcceptanceWindow = 96;
constexpr double kWeightOfUsual = 8;
constexpr std::size_t kMaxKinds = 4096;
// A shorter catch-up mostly measures the reading of the weights.
constexpr int kLeastTimedCatchUp = 32;

std::size_t confidence_bin(double confidence) {
  return confidence < 0.3 ? 0 : confidence < 0.6 ? 1 : confidence < 0.9 ? 2 : 3;
}

}  // namespace

void DraftPolicy::Average::add(double sample, double window) {
  weight = std::min(weight + 1, window);
  value += (sample - value) / weight;
}

DraftPolicy::Load& DraftPolicy::load_at(int num_sequences) {
  const auto [entry, is_new] = loads_.try_emplace(num_sequences);
  if (is_new) {
    entry->second.pass_cost = {size_ratio_};
    entry->second.row_cost = {1.0 / (num_sequences + rows_per_weight_read_)};
  }
  return entry->second;
}

const DraftPolicy::Acceptance& DraftPolicy::acceptance_of(Kind kind) const {
  const auto found = acceptances_.find(kind);
  return found == acceptances_.end() ? usual_ : found->second;
}

double DraftPolicy::acceptance(Kind kind) const { return acceptance_of(kind).overall.value; }

double DraftPolicy::acceptance(Kind kind, double confidence) const {
  return acceptance_of(kind).by_confidence[confidence_bin(confidence)].value;
}

bool DraftPolicy::is_solvent() const {
  return balance_seconds_ >= -kMostDebt * latest_plain_seconds_;
}

DraftPolicy::Plan DraftPolicy::plan(int num_sequences, std::span<const Candidate> candidates) {
  Plan plan{.num_sequences = num_sequences};
  const Load& load = load_at(num_sequences);
  if (std::ssize(load.plain_samples) < kLeastPlainSamples || step_ >= load.due_step) return plan;

  for (int i = 0; i < std::ssize(candidates); ++i) {
    // A token is worth 1 / num_sequences of a plain step.
    if (acceptance(candidates[i].kind) / num_sequences > load.row_cost.value)
      plan.chosen.push_back(i);
  }
  estimate_speedup(plan, candidates);
  drop_bad_investments(plan, candidates);
  estimate_speedup(plan, candidates);
  add_probes(plan, candidates);
  return plan;
}

// At the best depth for the chosen sequences. Chooses none if that is no gain.
void DraftPolicy::estimate_speedup(Plan& plan, std::span<const Candidate> candidates) const {
  const Load& load = loads_.at(plan.num_sequences);
  const double cost =
      load.pass_cost.value + load.row_cost.value * static_cast<double>(plan.chosen.size());
  double yield = 1.0;
  plan.speedup = 1.0;
  for (int depth = 1; depth <= max_depth_; ++depth) {
    for (const int i : plan.chosen) {
      yield += std::pow(acceptance(candidates[i].kind), depth) / plan.num_sequences;
    }
    const double speedup = yield / (1 + depth * cost);
    if (speedup <= plan.speedup) break;
    plan.speedup = speedup;
  }
  plan.max_depth = max_depth_;
  if (plan.speedup < kLeastSpeedup) plan = {.num_sequences = plan.num_sequences};
}

double DraftPolicy::catch_up_seconds(const Plan& plan, const Candidate& candidate) const {
  if (candidate.num_behind == 0) return 0.0;
  const Load& load = loads_.at(plan.num_sequences);
  const double pass_seconds = load.pass_cost.value * load.plain_seconds;
  const double per_token = catch_up_seconds_per_token_.weight > 0
                               ? catch_up_seconds_per_token_.value
                               : pass_seconds / (plan.num_sequences + rows_per_weight_read_);
  return std::max(pass_seconds, candidate.num_behind * per_token);
}

void DraftPolicy::drop_bad_investments(Plan& plan, std::span<const Candidate> candidates) const {
  if (plan.chosen.empty()) return;
  const double saved_per_token = loads_.at(plan.num_sequences).plain_seconds *
                                 (1 - 1 / plan.speedup) / static_cast<double>(plan.chosen.size());
  std::erase_if(plan.chosen, [&](int i) {
    const double seconds = catch_up_seconds(plan, candidates[i]);
    return seconds > 0 && (!is_solvent() || seconds > saved_per_token * candidates[i].num_left);
  });
}

// Adds the sequences that the balance covers, those that are least behind first.
void DraftPolicy::add_probes(Plan& plan, std::span<const Candidate> candidates) {
  const bool is_under_way = num_probe_steps_left_ > 0;
  if (!is_under_way && step_ < next_probe_step_) return;
  std::vector<int> others;
  for (int i = 0; i < std::ssize(candidates); ++i) {
    if (!std::ranges::binary_search(plan.chosen, i)) others.push_back(i);
  }
  std::ranges::stable_sort(others, {}, [&](int i) { return candidates[i].num_behind; });

  const Load& load = loads_.at(plan.num_sequences);
  const int num_steps = is_under_way ? num_probe_steps_left_ : kProbeSteps;
  const double seconds_per_cost = num_steps * load.plain_seconds;
  double left = balance_seconds_;
  if (plan.chosen.empty()) left -= seconds_per_cost * load.pass_cost.value;
  for (const int i : others) {
    left -= seconds_per_cost * load.row_cost.value + catch_up_seconds(plan, candidates[i]);
    if (left < 0) break;
    plan.chosen.insert(std::ranges::upper_bound(plan.chosen, i), i);
    plan.max_depth = std::max(plan.max_depth, 1);
    num_probe_steps_left_ = num_steps;
  }
}

bool DraftPolicy::pays_to_go_on(const Plan& plan, double num_tokens, int num_rows) const {
  const Load& load = loads_.at(plan.num_sequences);
  const double cost = load.pass_cost.value + load.row_cost.value * num_rows;
  return num_tokens / plan.num_sequences > plan.speedup * cost;
}

void DraftPolicy::record_passes(int num_sequences, int num_passes, double seconds) {
  charge(seconds);
  Load& load = load_at(num_sequences);
  if (num_passes == 0 || load.plain_seconds <= 0) return;
  // The limit keeps one stall of the machine from ending the drafts.
  const double cost = seconds / num_passes / load.plain_seconds;
  load.pass_cost.add(std::min(cost, 2 * load.pass_cost.value + 0.1), kCostWindow);
}

void DraftPolicy::record_catch_up(int num_tokens, double seconds) {
  charge(seconds);
  if (num_tokens >= kLeastTimedCatchUp) catch_up_seconds_per_token_.add(seconds / num_tokens, 4);
}

void DraftPolicy::record_token(Kind kind, double confidence, bool is_accepted) {
  if (acceptances_.size() >= kMaxKinds) acceptances_.clear();
  const auto [entry, is_new] = acceptances_.try_emplace(kind, usual_);
  if (is_new) {
    entry->second.overall.weight = kWeightOfUsual;
    for (Average& average : entry->second.by_confidence) average.weight = kWeightOfUsual;
  }
  for (Acceptance* each : {&entry->second, &usual_}) {
    each->overall.add(is_accepted ? 1 : 0, kAcceptanceWindow);
    each->by_confidence[confidence_bin(confidence)].add(is_accepted ? 1 : 0, kAcceptanceWindow);
  }
  num_accepted_ += is_accepted ? 1 : 0;
}

void DraftPolicy::record_step(const StepTime& time) {
  ++step_;
  balance_seconds_ += kAllowance * time.seconds;
  if (time.num_tokens - time.num_draft_tokens == time.num_sequences) {
    Load& load = load_at(time.num_sequences);
    if (time.num_draft_tokens == 0) {
      record_plain(load, time.seconds);
    } else if (load.plain_seconds > 0) {
      record_verification(load, time);
    }
  }
  num_accepted_ = 0;
  if (latest_plain_seconds_ > 0) {
    balance_seconds_ = std::min(balance_seconds_, kMostCredit * latest_plain_seconds_);
  }
}

void DraftPolicy::record_plain(Load& load, double seconds) {
  load.plain_samples.push_back(seconds);
  if (std::ssize(load.plain_samples) > kMostPlainSamples) load.plain_samples.pop_front();
  std::vector<double> sorted(load.plain_samples.begin(), load.plain_samples.end());
  std::ranges::sort(sorted);
  latest_plain_seconds_ = load.plain_seconds = sorted[(sorted.size() - 1) / 2];
  load.due_step = step_ + kStepsBetweenPlainSamples;
}

void DraftPolicy::record_verification(Load& load, const StepTime& time) {
  const double cost = time.seconds / load.plain_seconds;
  const double worth = 1 + static_cast<double>(num_accepted_) / time.num_sequences;
  charge((cost - worth) * load.plain_seconds);
  // A surprise suggests that plain steps have changed too, as with the length of the context.
  const double expected = 1 + load.row_cost.value * time.num_draft_tokens;
  if (cost < 0.9 || cost > 1.5 * expected) load.due_step = step_;
  load.row_cost.add((std::clamp(cost, 1.0, 1.5 * expected) - 1) / time.num_draft_tokens,
                    kCostWindow);
  if (num_probe_steps_left_ == 0) return;
  if (--num_probe_steps_left_ == 0) next_probe_step_ = step_ + kStepsBetweenProbes;
}

}  // namespace graft
