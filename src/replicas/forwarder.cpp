#include "replicas/forwarder.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/messages.h"
#include "replicas/copies.h"

namespace graft {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};
constexpr int kMostRememberedBlocks = 1 << 20;

bool caches_prefixes(const EngineOptions& options, const EngineInfo& info) {
  return options.enable_prefix_caching && info.num_blocks > 0;
}

RouterLimits router_limits(const Replicas& replicas, const EngineOptions& options) {
  const EngineInfo& info = replicas.front().core->info();
  const int num_blocks = caches_prefixes(options, info) ? info.num_blocks : 0;
  return {static_cast<int>(replicas.size()), info.block_size,
          static_cast<std::size_t>(std::min(num_blocks, kMostRememberedBlocks)), options.max_loras};
}

}  // namespace

Forwarder::Forwarder(const Replicas& replicas, const EngineOptions& options, Outbox& outbox)
    : replicas_(replicas),
      outbox_(outbox),
      max_step_seconds_(options.replica_step_seconds),
      router_(router_limits(replicas, options)),
      losses_(replicas.size()) {
  const EngineInfo& info = replicas.front().core->info();
  if (caches_prefixes(options, info)) block_size_ = info.block_size;
  if (info.image_tokens) image_token_id_ = info.image_tokens->feature_token_id;
  for (int replica = 0; replica < std::ssize(replicas); ++replica) {
    watchers_.emplace_back([this, replica] { watch(replica); });
  }
}

// Outputs are posted under the lock, which keeps a choice's in order.
template <class Change>
void Forwarder::under_lock(const Change& change) {
  Effects effects;
  {
    const std::lock_guard lock(mutex_);
    change(effects);
    outbox_.post(std::move(effects.outputs));
  }
  for (const auto& call : effects.calls) call();
}

void Forwarder::submit(std::vector<Request> requests, std::span<const RequestId> ids) {
  Flights flights;
  std::span rest = ids;
  for (Request& request : requests) {
    const int count = request.num_choices;
    Demand demand = demand_of(request, block_size_, image_token_id_);
    flights.push_back(std::make_shared<Flight>(Flight{.request = std::move(request),
                                                      .ids = {rest.begin(), rest.begin() + count},
                                                      .submission_id = ids.front(),
                                                      .demand = std::move(demand),
                                                      .num_open = count}));
    rest = rest.subspan(count);
  }
  {
    const std::lock_guard lock(mutex_);
    for (const auto& flight : flights) {
      for (const RequestId id : flight->ids) {
        open_.emplace(id, Choice{flight, {id, flight->request.is_constrained}});
      }
    }
  }
  try {
    place(flights);
  } catch (...) {
    under_lock([&](Effects& effects) {
      for (const auto& flight : flights) withdraw(*flight, {}, effects);
      effects.outputs.clear();  // nothing was queued, so nothing ends
    });
    throw;
  }
}

// Returns once each flight runs on a replica that is up. If it throws, they must be withdrawn.
void Forwarder::place(const Flights& flights) {
  while (true) {
    std::map<int, Flights> batches;
    under_lock([&](Effects& effects) {
      batches = route(flights);
      if (!batches.empty()) return;
      for (const auto& flight : flights) accept(*flight, effects);
    });
    if (batches.empty()) return;
    for (const auto& [replica, batch] : batches) send(replica, batch);
  }
}

// Finds a replica for each flight that has none that is up.
std::map<int, Forwarder::Flights> Forwarder::route(const Flights& flights) {
  if (failure_) throw EngineStoppedError(*failure_);
  std::map<int, Flights> batches;
  for (const auto& flight : flights) {
    if (flight->num_open == 0 || (flight->ticket && router_.is_up(flight->ticket->replica)))
      continue;
    if (flight->ticket) {
      if (const auto reason = why_not_to_move(*flight)) throw EngineStoppedError(*reason);
      flight->has_moved = true;
      flight->held.clear();
      ++num_moved_;
      for (const RequestId id : flight->ids) {
        if (open_.contains(id)) open_.at(id).delivery.start_over();
      }
    }
    flight->ticket = router_.route(flight->demand);
    batches[flight->ticket->replica].push_back(flight);
  }
  return batches;
}

std::optional<std::string> Forwarder::why_not_to_move(const Flight& flight) const {
  if (failure_) return failure_;
  const Loss& loss = losses_[flight.ticket->replica];
  if (flight.has_moved) {
    return loss.reason +
           " It is the second that was lost under this request, so no third is tried.";
  }
  if (loss.is_crash && router_.num_up() == 1) {
    return loss.reason + " As one of its requests may be the cause, none is tried on the last one.";
  }
  return std::nullopt;
}

void Forwarder::send(int replica, const Flights& flights) {
  RemoteCore& core = *replicas_[replica].core;
  if (core.failure()) {  // already, so these are not to blame and have not used their move
    note_failure(replica);
    const std::lock_guard lock(mutex_);
    for (const auto& flight : flights) flight->ticket.reset();
    return;
  }
  std::vector<Request> requests;
  std::vector<RequestId> ids;
  for (const auto& flight : flights) {
    requests.push_back(request_for(replica, flight->request));
    ids.insert(ids.end(), flight->ids.begin(), flight->ids.end());
  }
  try {
    core.submit(std::move(requests), ids);
  } catch (const EngineStoppedError&) {
    if (!core.failure()) throw;
    note_failure(replica);
  }
}

void Forwarder::accept(Flight& flight, Effects& effects) {
  flight.is_placed = true;
  for (const RequestId id : flight.ids) {
    if (open_.contains(id)) {
      send_mask(id, open_.at(id), effects);
    } else {  // it ended before the flight moved, or was aborted meanwhile
      send_abort(id, flight, effects);
    }
  }
  for (Output& output : std::exchange(flight.held, {})) {
    take(flight.ticket->replica, std::move(output), effects);
  }
}

void Forwarder::take(int replica, Output output, Effects& effects) {
  const RequestId id = output.request_id;
  const auto found = open_.find(id);
  if (found == open_.end()) return;
  Flight& flight = *found->second.flight;
  if (!flight.ticket || flight.ticket->replica != replica) return;
  if (!flight.is_placed) return flight.held.push_back(std::move(output));

  router_.finish_prompt(*flight.ticket);
  const bool has_replica_ended_it = output.finish_reason.has_value();
  std::optional<Output> news = found->second.delivery.pass(std::move(output));
  if (news && news->finish_reason) {
    if (!has_replica_ended_it) send_abort(id, flight, effects);
    close(id, effects);
  } else {
    send_mask(id, found->second, effects);
  }
  if (news) effects.outputs.push_back(std::move(*news));
}

void Forwarder::send_mask(RequestId id, Choice& choice, Effects& effects) {
  if (!choice.flight->is_placed) return;
  RemoteCore* core = replicas_[choice.flight->ticket->replica].core.get();
  if (auto mask = choice.delivery.take_mask()) {
    effects.calls.emplace_back(
        [=, mask = std::move(*mask)]() mutable { core->allow_tokens(id, std::move(mask)); });
  }
}

void Forwarder::send_abort(RequestId id, const Flight& flight, Effects& effects) {
  if (!flight.ticket) return;
  RemoteCore* core = replicas_[flight.ticket->replica].core.get();
  effects.calls.emplace_back([=] { core->abort(id); });
}

void Forwarder::close(RequestId id, Effects& effects) {
  std::shared_ptr<Flight> flight = std::move(open_.extract(id).mapped().flight);
  if (--flight->num_open > 0) return;
  if (flight->ticket) router_.finish(*flight->ticket);
  effects.ended.push_back(std::move(flight));
}

// Ends the flight's open choices with the error, or as aborted if the engine was stopped.
void Forwarder::withdraw(Flight& flight, const std::string& error, Effects& effects) {
  for (const RequestId id : flight.ids) {
    send_abort(id, flight, effects);
    if (!open_.contains(id)) continue;
    const Delivery& delivery = open_.at(id).delivery;
    effects.outputs.push_back(error == kEngineStopped
                                  ? delivery.ending(FinishReason::kAbort)
                                  : delivery.ending(FinishReason::kError, error));
    close(id, effects);
  }
}

void Forwarder::allow_tokens(RequestId id, TokenMask mask) {
  under_lock([&](Effects& effects) {
    if (!open_.contains(id)) return;
    open_.at(id).delivery.allow_tokens(std::move(mask));
    send_mask(id, open_.at(id), effects);
  });
}

void Forwarder::abort(RequestId id) {
  under_lock([&](Effects& effects) {
    if (!open_.contains(id)) return;
    const Choice& choice = open_.at(id);
    effects.outputs.push_back(choice.delivery.ending(FinishReason::kAbort));
    if (choice.flight->is_placed) send_abort(id, *choice.flight, effects);
    close(id, effects);
  });
}

void Forwarder::watch(int replica) {
  RemoteCore& core = *replicas_[replica].core;
  while (is_up(replica)) {
    std::vector<Output> outputs = replicas_[replica].outbox->take(kWatchInterval);
    // A failure ends the replica's requests with errors, which must not be passed on.
    if (core.failure()) {
      note_failure(replica);
      break;
    }
    const double step_seconds = core.stats().step_seconds_so_far;
    under_lock([&](Effects& effects) {
      for (Output& output : outputs) take(replica, std::move(output), effects);
      if (step_seconds <= max_step_seconds_ || router_.num_up() == 1) return;
      give_up(replica,
              fmt::format("It has been in one step for {:.0f} seconds. Raise "
                          "--replica-step-seconds if steps take that long.",
                          step_seconds),
              true);
    });
  }
  move_requests_of(replica);
  core.stop();
}

void Forwarder::note_failure(int replica) {
  RemoteCore& core = *replicas_[replica].core;
  const bool is_crash = !failure() && core.has_crashed();
  const std::string reason = core.failure().value();
  const std::lock_guard lock(mutex_);
  give_up(replica, reason, is_crash);
}

void Forwarder::give_up(int replica, const std::string& reason, bool is_crash) {
  if (!router_.is_up(replica)) return;
  router_.remove(replica);
  if (failure_) return;
  losses_[replica] = {fmt::format("Replica {} is lost. {}", replica, reason), is_crash};
  if (router_.num_up() == 0) failure_ = losses_[replica].reason + " No other replica is left.";
}

// Each submission moves as one, since a scheduler is fair between submissions.
void Forwarder::move_requests_of(int replica) {
  std::map<RequestId, Flights> submissions;
  under_lock([&](Effects& effects) {
    Flights flights;  // a flight's ids are consecutive
    for (const auto& [id, choice] : open_) {
      if (!choice.flight->is_placed || choice.flight->ticket->replica != replica) continue;
      if (flights.empty() || flights.back() != choice.flight) flights.push_back(choice.flight);
    }
    for (const auto& flight : flights) {
      if (const auto reason = why_not_to_move(*flight)) {
        withdraw(*flight, *reason, effects);
      } else {
        flight->is_placed = false;
        submissions[flight->submission_id].push_back(flight);
      }
    }
    effects.calls.clear();  // aborts for the lost replica, which may never read them
  });
  for (const auto& submission : submissions) {
    const Flights& flights = submission.second;
    try {
      place(flights);
    } catch (const std::exception& error) {
      under_lock([&](Effects& effects) {
        for (const auto& flight : flights) withdraw(*flight, error.what(), effects);
      });
    }
  }
}

// Each watcher sees its replica gone, ends its requests and stops it.
void Forwarder::stop() {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = kEngineStopped;
    for (int replica = 0; replica < std::ssize(replicas_); ++replica) router_.remove(replica);
  }
  std::call_once(stopped_, [this] { std::ranges::for_each(watchers_, &std::thread::join); });
}

std::optional<std::string> Forwarder::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Forwarder::forget_prefixes() {
  const std::lock_guard lock(mutex_);
  router_.forget_prefixes();
}

bool Forwarder::is_up(int replica) const {
  const std::lock_guard lock(mutex_);
  return router_.is_up(replica);
}

void Forwarder::describe(EngineStats& stats) const {
  const std::lock_guard lock(mutex_);
  for (const Loss& loss : losses_) stats.replica_failures.push_back(loss.reason);
  stats.num_retried_requests = num_moved_;
}

}  // namespace graft
