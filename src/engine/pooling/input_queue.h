#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "engine/scheduling/sequence.h"

namespace graft {

struct InputLimits {
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;  // a step's first input may exceed it
  std::optional<int> max_loras;
};

// Decides which whole inputs each step of a bidirectional model computes.
//
// Inputs wait in order of priority, and then in rounds. Each submission (one submit() call) has
// about a step's worth of tokens in a round, and begins in the round after the current one. So a
// query waits for a step or two of a large batch, and not for all of it.
//
// A step takes the first input, so none starves. It then takes others with the same adapter, which
// read the same weights, and fills up with the earliest ones that fit. Each operation costs the
// logarithm of the queue's length for each input that it touches.
class InputQueue {
 public:
  using Inputs = std::vector<std::unique_ptr<Sequence>>;

  explicit InputQueue(const InputLimits& limits) : limits_(limits) {}

  // A submission's inputs must come one after the other.
  void add(std::unique_ptr<Sequence> input);
  // Empty only if the queue is.
  Inputs take_step();
  // Null if there is no input by that id.
  std::unique_ptr<Sequence> remove(RequestId id);
  Inputs take_all();

  [[nodiscard]] int size() const { return static_cast<int>(by_id_.size()); }

 private:
  struct InOrder {
    bool operator()(const Sequence* a, const Sequence* b) const;
  };
  using Line = std::set<const Sequence*, InOrder>;

  struct Batch {
    int num_inputs = 0;
    int num_tokens = 0;
    std::set<const LoraAdapter*> adapters;
  };

  [[nodiscard]] bool fits(const Sequence& input, const Batch& batch) const;
  [[nodiscard]] std::vector<RequestId> choose(const Line& line, std::int64_t last_priority,
                                              Batch& batch) const;

  InputLimits limits_;
  std::unordered_map<RequestId, std::unique_ptr<Sequence>> by_id_;
  Line all_;
  std::unordered_map<const LoraAdapter*, Line> by_adapter_;  // no line is empty
  std::uint64_t round_ = 0;
  // Of the latest submission.
  RequestId submission_id_ = 0;
  std::uint64_t submitted_tokens_ = 0;
};

}  // namespace graft
