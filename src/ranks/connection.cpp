#include "ranks/connection.h"

#include <utility>

#include "base/messages.h"

namespace graft {
namespace {

constexpr const char* kLost =
    "A rank has ended, and with it the whole job; mpirun says which on standard error. Check that "
    "rank's memory and machine, and start the engine again.";

}  // namespace

Connection::Connection(const EngineOptions& options, Outbox& outbox)
    : outbox_(outbox), job_(options), channel_(job_.socket()) {
  channel_.send(pack(options));
  reader_ = std::thread([this] { read_messages(); });
}

void Connection::submit(const std::vector<SentRequest>& requests, RequestId first_id) {
  const CallId id = next_call_++;
  RequestId end_id = first_id;
  for (const SentRequest& sent : requests) end_id += sent.request.num_choices;
  {
    const std::lock_guard lock(mutex_);
    submissions_[id] = {first_id, end_id};
  }
  channel_.send(pack(Method::kSubmit, id, requests, first_id));
  wait_for(id);
}

std::string Connection::wait_for(CallId id) {
  std::unique_lock lock(mutex_);
  answered_.wait(lock, [&] { return answers_.contains(id) || failure_; });
  submissions_.erase(id);
  if (!answers_.contains(id)) throw EngineStoppedError(failure_.value());
  Answer answer = std::move(answers_.extract(id).mapped());
  if (answer.thrown) answer.thrown->rethrow();
  return std::move(answer.result);
}

void Connection::read_messages() {
  while (auto bytes = channel_.receive()) {
    Unpacker message(std::move(*bytes));
    take(message);
  }
  std::unique_lock lock(mutex_);
  if (!failure_) failure_ = kLost;
  stats_.num_running = stats_.num_waiting = stats_.num_used_blocks = 0;
  stats_.step_seconds_so_far = 0;
  std::vector<Output> outputs;
  for (const RequestId id : std::exchange(open_, {})) {
    outputs.push_back(
        failure_ == kEngineStopped
            ? Output{.request_id = id, .finish_reason = FinishReason::kAbort}
            : Output{.request_id = id, .finish_reason = FinishReason::kError, .error = *failure_});
  }
  outbox_.post(std::move(outputs));
  answered_.notify_all();
  lock.unlock();
  job_.end();
}

// Rank 0 answers a submission before it sends any of its outputs.
void Connection::take(Unpacker& message) {
  auto status = message.next<Status>();
  const std::lock_guard lock(mutex_);
  stats_ = status.stats;
  stats_time_ = std::chrono::steady_clock::now();
  if (const auto id = message.next<std::optional<CallId>>()) {
    const Answer& answer =
        answers_[*id] = {message.next<std::optional<Thrown>>(), message.next<std::string>()};
    if (const auto submitted = submissions_.extract(*id); submitted && !answer.thrown) {
      const auto [first, end] = submitted.mapped();
      for (RequestId request = first; request < end; ++request) open_.insert(request);
    }
    answered_.notify_all();
  }
  for (const Output& output : status.outputs) {
    if (output.finish_reason) open_.erase(output.request_id);
  }
  outbox_.post(std::move(status.outputs));
  if (status.failure && !failure_) {
    // The other ranks may be in the middle of a step that rank 0 has given up.
    failure_ = std::move(status.failure);
    channel_.hang_up();
  }
}

EngineStats Connection::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  if (stats.num_running + stats.num_waiting > 0) {
    // Rank 0 reports several times a second. Add the time since its last report, so that a silent
    // rank 0 shows as a stalled step.
    const std::chrono::duration<double> silence = std::chrono::steady_clock::now() - stats_time_;
    stats.step_seconds_so_far += silence.count();
  }
  return stats;
}

std::optional<std::string> Connection::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Connection::close() {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = kEngineStopped;
  }
  channel_.hang_up();
  std::call_once(joined_, [this] { reader_.join(); });
}

}  // namespace graft
