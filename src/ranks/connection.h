#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "engine/outbox.h"
#include "ranks/calls.h"
#include "ranks/channel.h"
#include "ranks/mpi_job.h"

namespace graft {

// The front end's side of a job: it makes calls, posts outputs, and ends the open requests when the
// job ends. Safe to use from any thread.
class Connection {
 public:
  // The arguments are make_remote_engine()'s. `outbox` is used until close().
  Connection(const EngineOptions& options, const Digest& identity,
             const std::optional<Seating>& seating, Outbox& outbox);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { close(); }

  // For methods with no answer.
  template <class... Arguments>
  void tell(Method method, const Arguments&... arguments) {
    channel_.send(pack(method, CallId{0}, arguments...));
  }

  template <class... Arguments>
  CallId ask(Method method, const Arguments&... arguments) {
    const CallId id = next_call_++;
    channel_.send(pack(method, id, arguments...));
    return id;
  }

  // Throws what the call threw, or EngineStoppedError.
  template <class Result>
  Result answer(CallId id) {
    return Unpacker(wait_for(id)).next<Result>();
  }

  void submit(const std::vector<SentRequest>& requests, const std::vector<RequestId>& ids);
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] std::optional<std::string> failure() const;
  // As RemoteCore::has_crashed.
  [[nodiscard]] bool has_crashed();

  // Aborts the open requests, and returns when the job has ended.
  void close();

 private:
  struct Answer {
    std::optional<Thrown> thrown;
    std::string result;
  };

  // Who or what ended the connection.
  enum class Ending : std::uint8_t { kFrontEnd, kReport, kSilence, kHangUp };

  std::string wait_for(CallId id);
  void read_messages();
  void take(Unpacker& message);

  Outbox& outbox_;
  std::optional<double> max_silence_seconds_;
  MpiJob job_;
  Channel channel_;
  std::atomic<CallId> next_call_ = 1;

  mutable std::mutex mutex_;  // guards answered_ through ending_
  std::condition_variable answered_;
  std::map<CallId, Answer> answers_;
  std::map<CallId, std::vector<RequestId>> submissions_;  // those that are unanswered
  std::set<RequestId> open_;
  EngineStats stats_;
  std::chrono::steady_clock::time_point stats_time_;
  std::optional<std::string> failure_;
  Ending ending_ = Ending::kFrontEnd;

  std::once_flag joined_;
  std::thread reader_;
};

}  // namespace graft
