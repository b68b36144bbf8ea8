#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "engine/activity.h"
#include "engine/scheduling/sequence.h"
#include "graft/engine.h"

namespace graft {

// Takes requests through their steps: it schedules, launches, and turns results into outputs. All
// of it belongs to the step loop's thread. The methods with a default concern only models that
// generate or have a cache.
//
// A step that runs out of memory fails only its own requests. After any method throws, only
// end_all(), count() and take_outputs() may be called.
class StepDriver {
 public:
  StepDriver() = default;
  StepDriver(const StepDriver&) = delete;
  StepDriver& operator=(const StepDriver&) = delete;
  virtual ~StepDriver() = default;

  virtual void add(std::unique_ptr<Sequence> sequence) = 0;
  // These three implement Engine's methods of the same names.
  virtual void allow_tokens(RequestId /*id*/, std::vector<std::uint32_t>&& /*mask*/) {}
  virtual void abort(RequestId id) = 0;
  virtual void reset_prefix_cache() {}

  // Collects the step in flight, and frees or allocates the cache as `activity` needs. A pause does
  // not end a sleep. Returns why not if the cache does not fit, and the driver then sleeps on.
  [[nodiscard]] virtual std::optional<std::string> set_activity(Activity activity) = 0;
  [[nodiscard]] virtual bool is_running() const = 0;

  // While it is running, each iteration of the step loop calls the next four methods in order.
  // step() and supply_features() return whether there was anything to do.

  // Gives a token to each constrained sequence that has both its logits and its mask.
  virtual void sample_held() {}
  // Launches the next step, if there is one, and then collects the one that was in flight.
  virtual bool step() = 0;
  // Collects the step just launched, if the next cannot be scheduled without its results.
  virtual void finish_unless_overlapped() = 0;
  virtual bool supply_features() { return false; }

  // Ends every request, and discards the results of the step in flight.
  virtual void end_all(FinishReason reason, const std::string& error) = 0;
  virtual const EngineStats& count() = 0;
  virtual std::vector<Output> take_outputs() = 0;
};

// A step's rows are sorted by this, so that each adapter's form one segment and its weights are
// read once. Adapters that replace base matrices go last, so that the base weights are also read
// once.
std::tuple<bool, const LoraAdapter*, Task, bool> row_order_of(const Sequence& sequence);

// These are for Output::error.
inline constexpr const char* kNotFiniteMessage =
    "The model computed a NaN or an infinity for this request. Check the adapter and the "
    "checkpoint; if they are sound, their values need --dtype float32.";
std::string out_of_memory_message(const std::bad_alloc& error, bool is_on_gpu);

}  // namespace graft
