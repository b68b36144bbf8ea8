#include "replicas/router.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace graft {
namespace {

// Waiting delays one request, whereas computing a prefix again takes time from all.
constexpr int kUncachedTokenCost = 2;

}  // namespace

Router::Router(const RouterLimits& limits)
    : limits_(limits),
      states_(limits.num_replicas,
              {.keys = std::vector<std::uint64_t>(limits.num_remembered_blocks)}) {}

int Router::count_uncached(const State& state, const Demand& demand) const {
  int num_blocks = state.keys.empty() ? 0 : static_cast<int>(demand.block_keys.size());
  for (; num_blocks > 0; --num_blocks) {
    const std::uint64_t key = demand.block_keys[num_blocks - 1];
    if (state.keys[key % state.keys.size()] == key) break;
  }
  return demand.num_prompt_tokens - num_blocks * limits_.block_size;
}

std::int64_t Router::cost_of(const State& state, const Demand& demand) const {
  const std::int64_t cost = state.num_tokens + kUncachedTokenCost * count_uncached(state, demand);
  const auto& adapters = state.num_requests_by_adapter;
  if (demand.adapter == 0 || adapters.contains(demand.adapter)) return cost;
  // Each step then reads one more adapter, which costs about half a row. If its steps have room
  // for no more, the request also waits for the work of one of the others.
  const bool must_wait = limits_.max_loras && std::ssize(adapters) >= *limits_.max_loras;
  return cost + 1 + demand.num_output_tokens / 2 +
         (must_wait ? state.num_tokens / std::ssize(adapters) : 0);
}

int Router::choose(const Demand& demand) const {
  if (demand.replica && is_up(*demand.replica)) return *demand.replica;
  assert(num_up() > 0);
  int best = -1;
  std::pair<std::int64_t, std::uint64_t> lowest;
  for (int replica = 0; replica < std::ssize(states_); ++replica) {
    const State& state = states_[replica];
    if (!state.is_up) continue;
    // Equals take turns, so that the prefixes of a light load spread over every cache.
    const std::pair bid(cost_of(state, demand), state.last_turn);
    if (best >= 0 && bid >= lowest) continue;
    best = replica;
    lowest = bid;
  }
  return best;
}

Ticket Router::route(const Demand& demand) {
  const int replica = choose(demand);
  State& state = states_[replica];
  const Ticket ticket{replica, demand.adapter, count_uncached(state, demand),
                      demand.num_output_tokens};
  state.num_tokens += ticket.num_prompt_tokens + ticket.num_output_tokens;
  state.last_turn = ++num_turns_;
  if (demand.adapter != 0) ++state.num_requests_by_adapter[demand.adapter];
  if (!state.keys.empty()) {
    for (const std::uint64_t key : demand.block_keys) state.keys[key % state.keys.size()] = key;
  }
  return ticket;
}

void Router::finish_prompt(Ticket& ticket) {
  states_[ticket.replica].num_tokens -= std::exchange(ticket.num_prompt_tokens, 0);
}

void Router::finish(const Ticket& ticket) {
  State& state = states_[ticket.replica];
  state.num_tokens -= ticket.num_prompt_tokens + ticket.num_output_tokens;
  if (ticket.adapter != 0 && --state.num_requests_by_adapter.at(ticket.adapter) == 0) {
    state.num_requests_by_adapter.erase(ticket.adapter);
  }
}

void Router::forget_prefixes() {
  for (State& state : states_) std::ranges::fill(state.keys, 0);
}

void Router::remove(int replica) { states_.at(replica).is_up = false; }

bool Router::is_up(int replica) const {
  return replica >= 0 && replica < std::ssize(states_) && states_[replica].is_up;
}

int Router::num_up() const {
  return static_cast<int>(std::ranges::count_if(states_, &State::is_up));
}

}  // namespace graft
