#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "replicas/delivery.h"
#include "replicas/replica.h"
#include "replicas/router.h"

namespace graft {

// Carries requests to the replicas and their outputs back, with a thread for each replica. When one
// is lost, its requests move to the others. A request keeps its ids wherever it runs, and so its
// draws. The public methods are Engine's, and are safe to use from any thread.
//
// Two rules bound the harm of a request that ends the replica that it runs on: a request moves only
// once, and the requests of a replica that crashed do not move to the last one.
class Forwarder {
 public:
  // `replicas` and `outbox` must outlive it.
  Forwarder(const Replicas& replicas, const EngineOptions& options, Outbox& outbox);
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;
  ~Forwarder() { stop(); }

  // The requests' adapters and images are Copies.
  void submit(std::vector<Request> requests, std::span<const RequestId> ids);
  void allow_tokens(RequestId id, TokenMask mask);
  void abort(RequestId id);
  void stop();
  [[nodiscard]] std::optional<std::string> failure() const;

  // Call when the replicas' prefix caches are emptied.
  void forget_prefixes();
  // Call when a replica reports a failure. From then on, no request is sent to it.
  void note_failure(int replica);
  [[nodiscard]] bool is_up(int replica) const;
  // Sets the fields that are about replicas.
  void describe(EngineStats& stats) const;

 private:
  // A request with all of its choices, which stay together to share the prompt.
  struct Flight {
    Request request;
    std::vector<RequestId> ids;
    RequestId submission_id = 0;
    Demand demand;
    std::optional<Ticket> ticket;
    int num_open = 0;
    bool has_moved = false;
    // Until every replica has accepted its part of the submission, the flight belongs to the thread
    // in place(), and its outputs are held back.
    bool is_placed = false;
    std::vector<Output> held;
  };
  using Flights = std::vector<std::shared_ptr<Flight>>;

  struct Choice {
    std::shared_ptr<Flight> flight;
    Delivery delivery;
  };

  struct Loss {
    std::string reason;  // empty while the replica is up
    bool is_crash = false;
  };

  // What a change made under the lock leaves to do.
  struct Effects {
    std::vector<Output> outputs;
    std::vector<std::function<void()>> calls;  // to replicas, which may block
    Flights ended;                             // destroying one may call a replica too
  };

  template <class Change>
  void under_lock(const Change& change);

  void place(const Flights& flights);
  void send(int replica, const Flights& flights);
  void watch(int replica);
  void move_requests_of(int replica);

  // These need the lock.
  void give_up(int replica, const std::string& reason, bool is_crash);
  std::map<int, Flights> route(const Flights& flights);
  [[nodiscard]] std::optional<std::string> why_not_to_move(const Flight& flight) const;
  void accept(Flight& flight, Effects& effects);
  void take(int replica, Output output, Effects& effects);
  void send_mask(RequestId id, Choice& choice, Effects& effects);
  void send_abort(RequestId id, const Flight& flight, Effects& effects);
  void close(RequestId id, Effects& effects);
  void withdraw(Flight& flight, const std::string& error, Effects& effects);

  const Replicas& replicas_;
  Outbox& outbox_;
  int block_size_ = 0;  // 0 without a prefix cache
  std::optional<TokenId> image_token_id_;
  double max_step_seconds_;

  mutable std::mutex mutex_;  // guards router_ through failure_, and the flights
  Router router_;
  std::map<RequestId, Choice> open_;
  std::vector<Loss> losses_;
  std::uint64_t num_moved_ = 0;
  std::optional<std::string> failure_;

  std::once_flag stopped_;
  std::vector<std::thread> watchers_;
};

}  // namespace graft
