#pragma once

#include <condition_variable>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "engine/outbox.h"
#include "engine/step_driver.h"
#include "graft/engine.h"

namespace graft {

// The thread that owns the scheduler, the cache and the backend's ops. Other threads leave it
// messages, which it reads between steps. Its methods are Engine's of the same names.
class StepLoop {
 public:
  // The outbox must outlive the loop.
  StepLoop(std::unique_ptr<StepDriver> stepper, Outbox& outbox);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop() { stop(); }

  void submit(std::vector<std::unique_ptr<Sequence>> sequences);
  void allow_tokens(RequestId id, std::vector<std::uint32_t> mask);
  void abort(RequestId id);
  void reset_prefix_cache();
  void set_activity(Activity activity);
  void stop();

  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] std::optional<std::string> failure() const;

 private:
  struct ActivityChange {
    Activity activity;
    std::promise<std::optional<std::string>> refusal;
  };

  struct Inbox {
    std::vector<std::unique_ptr<Sequence>> arrivals;
    std::vector<std::pair<RequestId, std::vector<std::uint32_t>>> masks;
    std::vector<RequestId> aborts;
    std::vector<ActivityChange> changes;
    bool resets_prefix_cache = false;

    [[nodiscard]] bool empty() const {
      return arrivals.empty() && masks.empty() && aborts.empty() && changes.empty() &&
             !resets_prefix_cache;
    }
  };

  void run();
  bool read_inbox(bool may_sleep);
  void publish();

  Outbox& outbox_;
  std::unique_ptr<StepDriver> stepper_;  // used only by the loop's thread

  mutable std::mutex mutex_;  // guards woken_ through failure_
  std::condition_variable woken_;
  Inbox inbox_;
  EngineStats stats_;
  std::optional<Clock::time_point> step_start_;  // unset while the loop sleeps
  std::optional<std::string> failure_;

  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace graft
