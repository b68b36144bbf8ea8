#include "driver/stream.h"

#include <chrono>
#include <thread>

#include "driver/context.h"

namespace graft::sim {

void Stream::submit(std::function<void()> operation) {
  require(!capture, "only launches can be captured");
  const std::lock_guard lock(queue_mutex_);
  queue_.push_back(std::move(operation));
  ++num_submitted_;
}

bool Stream::advance(Ticket ticket) {
  while (!has_reached(ticket)) {
    const std::lock_guard running(running_mutex_);
    if (has_reached(ticket)) break;
    if (hangs_) return false;
    std::function<void()> operation;
    {
      const std::lock_guard lock(queue_mutex_);
      operation = std::move(queue_.front());
      queue_.pop_front();
    }
    try {
      if (context_.sticky_error == CUDA_SUCCESS) operation();
    } catch (const Fault& fault) {
      context_.fail(fault);
    }
    if (!hangs_) ++num_completed_;
  }
  return true;
}

void Stream::wait(Ticket ticket) {
  while (!advance(ticket)) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace graft::sim
