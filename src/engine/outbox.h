#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "graft/request.h"

namespace graft {

// Buffers outputs between the step loop and their readers, so that a slow reader never blocks the
// loop. A request's unread outputs are merged into one. Safe to use from any thread.
class Outbox {
 public:
  Outbox();
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  void post(std::vector<Output> outputs);

  // As Engine::poll and Engine::output_fd.
  std::vector<Output> take(std::chrono::milliseconds timeout);
  [[nodiscard]] int fd() const { return event_fd_; }

  // Hides these requests' outputs from take(). take_finished() waits for and returns each one.
  void reserve(std::span<const RequestId> ids);
  void cancel(std::span<const RequestId> reserved_ids);
  Output take_finished(RequestId id);

 private:
  int event_fd_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::map<RequestId, Output> open_;
  std::map<RequestId, Output> reserved_;
};

}  // namespace graft
