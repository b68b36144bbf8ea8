#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/runner.h"
#include "engine/scheduling/sequence.h"

namespace graft {

// A step between its launch and its collection, during which its sequences may end or restart.
//
// Such a sequence releases its blocks and its recurrent state at once, though the step still writes
// to them. That is safe because their next owner uses them only in a later step.
class StepInFlight {
 public:
  struct Results {
    std::vector<Prediction> predictions;  // of the sequences that were not dropped
    // Ended sequences whose logits were not finite. The pointers are valid while this step exists.
    std::vector<const Sequence*> ended_not_finite;
  };

  StepInFlight(std::span<const Chunk> chunks, Launched launched, Clock::time_point launch_time);

  [[nodiscard]] bool allows_overlap() const { return launched_.allows_overlap; }
  [[nodiscard]] int num_tokens() const { return size_.num_tokens; }
  // The step had the device from its launch or from `previous_end`, whichever is later, to `end`.
  [[nodiscard]] StepTime time(Clock::time_point previous_end, Clock::time_point end) const;

  // Sets is_in_flight, and appends a token_in_slot() to each sequence that will go on after the
  // token that this step chooses. The step before must have been collected.
  void mark_sequences();
  // Discards the step's results for a sequence, which must not be marked yet.
  void drop(const Sequence& sequence) { dropped_.try_emplace(&sequence); }
  // Like drop(), for a sequence that has ended, whether or not it is marked. Takes ownership.
  void keep_ended(std::unique_ptr<Sequence> sequence);
  // Waits for the results, and undoes mark_sequences().
  Results collect();

 private:
  Launched launched_;
  std::vector<Sequence*> sequences_;
  StepTime size_;
  Clock::time_point launch_time_;
  // Ended sequences are owned here, so that no new sequence can reuse an address that is a key.
  std::unordered_map<const Sequence*, std::unique_ptr<Sequence>> dropped_;
};

}  // namespace graft
