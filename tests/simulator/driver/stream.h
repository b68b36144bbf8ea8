#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace graft::sim {

struct Context;
struct Graph;

// A stream that defers its work until a thread waits for it, and then runs it on that thread.
class Stream {
 public:
  // A position in the queue: the number of operations submitted before it.
  using Ticket = uint64_t;

  explicit Stream(Context& context) : context_(context) {}

  // A Fault from `operation` becomes the context's sticky error, after which nothing more runs.
  void submit(std::function<void()> operation);

  Ticket end() const { return num_submitted_; }
  bool has_reached(Ticket ticket) const { return num_completed_ >= ticket; }

  // Runs the work before `ticket`. Returns false if the stream hangs before it gets there.
  bool advance(Ticket ticket);
  // As advance(), but on a stream that hangs it never returns.
  void wait(Ticket ticket);
  void finish() { wait(end()); }

  // Called by an operation that is never to complete.
  void hang() { hangs_ = true; }

  // While this is set, launches become its nodes instead of running.
  std::shared_ptr<Graph> capture;

 private:
  Context& context_;
  std::mutex queue_mutex_;
  std::mutex running_mutex_;
  std::deque<std::function<void()>> queue_;
  std::atomic<Ticket> num_submitted_ = 0;
  std::atomic<Ticket> num_completed_ = 0;
  std::atomic<bool> hangs_ = false;
};

}  // namespace graft::sim
