#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "engine/pooling/input_queue.h"
#include "engine/pooling/pooler.h"
#include "engine/step_driver.h"

namespace graft {

// Takes the inputs of a bidirectional model through their one step each, packed, with no cache. On
// an asynchronous backend it launches step n + 1 before it collects step n.
class InputStepper final : public StepDriver {
 public:
  // The arguments are as for Runner.
  InputStepper(const Model& model, const ModuleTable& modules, Backend& backend,
               const InputLimits& limits, Followers* followers, std::function<void()> check_weights)
      : model_(model),
        backend_(backend),
        followers_(followers),
        check_weights_(std::move(check_weights)),
        pooler_(model, modules, backend, followers),
        queue_(limits) {}

  void add(std::unique_ptr<Sequence> sequence) override { queue_.add(std::move(sequence)); }
  void abort(RequestId id) override;

  [[nodiscard]] std::optional<std::string> set_activity(Activity activity) override;
  [[nodiscard]] bool is_running() const override { return is_running_; }

  bool step() override;
  void finish_unless_overlapped() override;

  void end_all(FinishReason reason, const std::string& error) override;
  const EngineStats& count() override;
  std::vector<Output> take_outputs() override { return std::exchange(outputs_, {}); }

 private:
  struct Flight {
    InputQueue::Inputs inputs;
    Pending<std::vector<PooledResult>> results;
  };

  Pending<std::vector<PooledResult>> launch(const InputQueue::Inputs& inputs);
  void collect();
  Output& end(const Sequence& input, FinishReason reason, const std::string& error = {});

  const Model& model_;
  Backend& backend_;
  Followers* followers_;
  std::function<void()> check_weights_;
  Pooler pooler_;
  InputQueue queue_;
  bool is_running_ = true;
  // Members, so that end_all() finds their inputs if launching or collecting throws.
  Flight launching_;
  Flight in_flight_;
  EngineStats totals_;
  std::vector<Output> outputs_;
};

// Appends a whole input to the step of a bidirectional model. `types` may be empty.
void append_input(std::span<const TokenId> tokens, std::span<const TokenId> types,
                  TokenRange outputs, const LoraAdapter* adapter, Step& step);

}  // namespace graft
