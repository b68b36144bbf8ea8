#include "ranks/connection.h"

#include <fmt/format.h>

#include <utility>

#include "base/messages.h"

namespace graft {
namespace {

constexpr const char* kLost =
    "A rank has ended, and with it the whole job; mpirun says which on standard error. Check that "
    "rank's memory and machine, and start the engine again.";

}  // namespace

Connection::Connection(const EngineOptions& options, const Digest& identity,
                       const std::optional<Seating>& seating, Outbox& outbox)
    : outbox_(outbox), job_(options, seating), channel_(job_.socket()) {
  if (seating) max_silence_seconds_ = options.replica_silence_seconds;
  channel_.send(pack(options, identity));
  reader_ = std::thread([this] { read_messages(); });
}

void Connection::submit(const std::vector<SentRequest>& requests,
                        const std::vector<RequestId>& ids) {
  const CallId id = next_call_++;
  {
    const std::lock_guard lock(mutex_);
    submissions_[id] = ids;
  }
  channel_.send(pack(Method::kSubmit, id, requests, ids));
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
  bool has_loaded = false;
  while (auto bytes = channel_.receive()) {
    Unpacker message(std::move(*bytes));
    take(message);
    // Rank 0 is silent while it loads, and reports several times a second from then on.
    if (max_silence_seconds_ && !std::exchange(has_loaded, true)) {
      channel_.limit_silence(*max_silence_seconds_);
    }
  }
  const bool has_hung_up = channel_.has_hung_up();
  channel_.hang_up();  // a sender may be blocked on a job that reads nothing
  std::unique_lock lock(mutex_);
  if (!failure_) {
    ending_ = has_hung_up ? Ending::kHangUp : Ending::kSilence;
    failure_ = has_hung_up ? kLost
                           : fmt::format(
                                 "It was silent for {} seconds. Check its machine and the "
                                 "network, or raise --replica-silence-seconds.",
                                 max_silence_seconds_.value_or(0));
  }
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
      open_.insert(submitted.mapped().begin(), submitted.mapped().end());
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
    ending_ = Ending::kReport;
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

bool Connection::has_crashed() {
  std::unique_lock lock(mutex_);
  if (ending_ != Ending::kHangUp) return ending_ == Ending::kReport;
  lock.unlock();
  return job_.has_crashed();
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
