#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/images/feature_supply.h"
#include "engine/runner.h"
#include "engine/scheduling/scheduler.h"
#include "engine/step_driver.h"
#include "engine/step_in_flight.h"
#include "graft/engine.h"

namespace graft {

// Drives a model that has a cache. On an asynchronous backend it launches step n + 1 before it
// collects step n, so the device never waits for the host.
class Stepper final : public StepDriver {
 public:
  // `drafter` may be null.
  Stepper(Runner runner, FeatureSupply features, const SchedulerLimits& limits,
          std::unique_ptr<Drafter> drafter);

  void add(std::unique_ptr<Sequence> sequence) override { scheduler_.add(std::move(sequence)); }
  void allow_tokens(RequestId id, std::vector<std::uint32_t>&& mask) override;
  void abort(RequestId id) override { end(id, FinishReason::kAbort); }
  void reset_prefix_cache() override;

  [[nodiscard]] std::optional<std::string> set_activity(Activity activity) override;
  [[nodiscard]] bool is_running() const override { return is_running_; }

  void sample_held() override;
  bool step() override;
  void finish_unless_overlapped() override;
  bool supply_features() override;

  void end_all(FinishReason reason, const std::string& error) override;
  const EngineStats& count() override;
  std::vector<Output> take_outputs() override { return std::exchange(outputs_, {}); }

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
