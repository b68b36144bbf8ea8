#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/outbox.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "graft/engine.h"

namespace graft {

// The thread that owns the scheduler, the cache and the backend's ops. Other threads leave it
// messages, which it reads between steps. Its methods are Engine's of the same names.
class StepLoop {
 public:
  // The references must outlive the loop.
  StepLoop(const Model& model, Backend& backend, KvCache cache, const SchedulerLimits& limits,
           Outbox& outbox);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop() { stop(); }

  void submit(std::vector<std::unique_ptr<Sequence>> sequences);
  void abort(RequestId id);
  void reset_prefix_cache();
  void stop();

  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] std::optional<std::string> failure() const;

 private:
  struct Inbox {
    std::vector<std::unique_ptr<Sequence>> arrivals;
    std::vector<RequestId> aborts;
    bool resets_prefix_cache = false;

    [[nodiscard]] bool empty() const {
      return arrivals.empty() && aborts.empty() && !resets_prefix_cache;
    }
  };

  void run();
  bool read_inbox();
  void step();
  void accept(Prediction& prediction);
  void end(RequestId id, FinishReason reason, std::string error = {});
  void publish();

  const Model& model_;
  Backend& backend_;
  Outbox& outbox_;

  // The loop's own.
  KvCache cache_;
  Scheduler scheduler_;
  EngineStats totals_;
  std::vector<Output> outputs_;

  mutable std::mutex mutex_;  // guards the next four
  std::condition_variable woken_;
  Inbox inbox_;
  EngineStats stats_;
  std::optional<std::string> failure_;

  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace graft
