#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/activity.h"
#include "engine/images/feature_supply.h"
#include "engine/runner.h"
#include "engine/scheduling/scheduler.h"
#include "engine/step_in_flight.h"
#include "graft/engine.h"

namespace graft {

// Takes requests through their steps: it schedules, launches, and turns results into outputs. On an
// asynchronous backend it launches step n + 1 before it collects step n, so the device never waits
// for the host. All of it belongs to the step loop's thread.
//
// A step that runs out of memory fails only its own requests. After any method throws, only
// end_all(), count() and take_outputs() may be called.
class Stepper {
 public:
  // `drafter` may be null.
  Stepper(Runner runner, FeatureSupply features, const SchedulerLimits& limits,
          std::unique_ptr<Drafter> drafter);

  void add(std::unique_ptr<Sequence> sequence) { scheduler_.add(std::move(sequence)); }
  // These three implement Engine's methods of the same names.
  void allow_tokens(RequestId id, std::vector<std::uint32_t> mask);
  void abort(RequestId id) { end(id, FinishReason::kAbort); }
  void reset_prefix_cache();

  // Collects the step in flight, and frees or allocates the cache as `activity` needs. A pause does
  // not end a sleep. Returns why not if the cache does not fit, and the stepper then sleeps on.
  [[nodiscard]] std::optional<std::string> set_activity(Activity activity);
  [[nodiscard]] bool is_running() const { return is_running_; }

  // While it is running, each iteration of the step loop calls the next four methods in order.
  // step() and supply_features() return whether there was anything to do.

  // Gives a token to each constrained sequence that has both its logits and its mask.
  void sample_held();
  // Launches the next step, if there is one, and then collects the one that was in flight.
  bool step();
  // Collects the step just launched, if the next cannot be scheduled without its results.
  void finish_unless_overlapped();
  bool supply_features();

  // Ends every request, and discards the results of the step in flight.
  void end_all(FinishReason reason, const std::string& error);
  const EngineStats& count();
  std::vector<Output> take_outputs() { return std::exchange(outputs_, {}); }

 private:
  void add_drafts(std::span<Chunk> chunks);
  void finish();
  void collect(StepInFlight& step);
  void abandon_step(std::span<const Chunk> chunks, const std::bad_alloc& error);
  void fail_for_memory(std::span<const RequestId> ids, const std::bad_alloc& error);
  void accept(std::vector<Prediction> predictions);
  std::span<Prediction> verify(std::span<Prediction> predictions);
  void accept(Prediction& prediction);
  void fail(const Prediction& prediction);
  void invalidate_cached(const Sequence& sequence);
  Output& add_output(const Sequence& sequence);
  void end(RequestId id, FinishReason reason, std::string error = {},
           bool no_token_allowed = false);

  bool caches_prefixes_;
  bool is_running_ = true;
  Runner runner_;
  FeatureSupply features_;
  std::unique_ptr<Drafter> drafter_;  // outlives the sequences
  Scheduler scheduler_;
  std::optional<StepInFlight> in_flight_;  // the latest that was launched
  Clock::time_point collection_time_;      // of the latest that was collected
  // While step n is collected: the sequences that step n + 1 admitted with a prefix cache hit.
  std::vector<RequestId> unchecked_hits_;
  EngineStats totals_;
  std::vector<Output> outputs_;
};

}  // namespace graft
