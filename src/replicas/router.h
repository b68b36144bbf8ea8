#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace graft {

// What the router knows of a request.
struct Demand {
  int num_prompt_tokens = 0;
  std::int64_t num_output_tokens = 0;  // an estimate, over all of its choices
  std::uint64_t adapter = 0;           // equal for equal adapters, and 0 for none
  // For each whole block of the prompt, a hash of all that its cache entry depends on, which
  // includes the blocks before it. Empty if the request cannot hit the prefix cache.
  std::vector<std::uint64_t> block_keys;
  std::optional<int> replica;  // it goes there if that one is up
};

// A request's share of a replica's load, in tokens.
struct Ticket {
  int replica = 0;
  std::uint64_t adapter = 0;
  std::int64_t num_prompt_tokens = 0;  // those that are neither cached nor computed yet
  std::int64_t num_output_tokens = 0;
};

struct RouterLimits {
  int num_replicas = 1;
  int block_size = 16;
  std::size_t num_remembered_blocks = 0;  // for each replica
  std::optional<int> max_loras;
};

// Sends each request to the replica where it costs least. The cost, in tokens, is the work that the
// replica has already, plus the part of the prompt that it has not cached, plus a charge for adding
// an adapter to its steps. The router asks the replicas nothing: it infers their state from what it
// has sent them. Its choices affect only speed.
class Router {
 public:
  explicit Router(const RouterLimits& limits);

  // At least one replica must be up.
  Ticket route(const Demand& demand);
  void finish_prompt(Ticket& ticket);
  void finish(const Ticket& ticket);

  void forget_prefixes();
  void remove(int replica);
  [[nodiscard]] bool is_up(int replica) const;
  [[nodiscard]] int num_up() const;

 private:
  struct State {
    bool is_up = true;
    std::int64_t num_tokens = 0;
    std::map<std::uint64_t, int> num_requests_by_adapter;
    // Block keys, each in the slot that it hashes to. Newer ones overwrite older ones, at about the
    // rate at which the replica evicts them.
    std::vector<std::uint64_t> keys;
    std::uint64_t last_turn = 0;
  };

  [[nodiscard]] int count_uncached(const State& state, const Demand& demand) const;
  [[nodiscard]] std::int64_t cost_of(const State& state, const Demand& demand) const;
  [[nodiscard]] int choose(const Demand& demand) const;

  RouterLimits limits_;
  std::vector<State> states_;
  std::uint64_t num_turns_ = 0;
};

}  // namespace graft
