#include "engine/step_in_flight.h"

#include <algorithm>
#include <utility>

namespace graft {

StepInFlight::StepInFlight(std::span<const Chunk> chunks, Launched launched,
                           Clock::time_point launch_time)
    : launched_(std::move(launched)), launch_time_(launch_time) {
  for (const Chunk& chunk : chunks) {
    sequences_.push_back(chunk.sequence);
    ++size_.num_sequences;
    size_.num_tokens += chunk.end - chunk.begin;
    size_.num_draft_tokens += chunk.sequence->num_draft_tokens;
  }
}

StepTime StepInFlight::time(Clock::time_point previous_end, Clock::time_point end) const {
  StepTime time = size_;
  time.seconds = seconds_between(std::max(launch_time_, previous_end), end);
  return time;
}

void StepInFlight::mark_sequences() {
  for (Sequence* sequence : sequences_) sequence->is_in_flight = !dropped_.contains(sequence);
  for (const auto& [sequence, in_slot] : launched_.next_tokens) {
    const bool goes_on = sequence->num_tokens() + 1 < sequence->max_length;
    if (sequence->is_in_flight && goes_on) sequence->tokens.push_back(in_slot);
  }
}

void StepInFlight::keep_ended(std::unique_ptr<Sequence> sequence) {
  // Release the adapter now: a client that sees the request end may expect its memory to be free.
  sequence->adapter.reset();
  const Sequence* address = sequence.get();
  dropped_[address] = std::move(sequence);
}

StepInFlight::Results StepInFlight::collect() {
  Results results;
  for (Prediction& prediction : Runner::collect(launched_)) {
    const auto dropped = dropped_.find(prediction.sequence);
    if (dropped == dropped_.end()) {
      results.predictions.push_back(std::move(prediction));
    } else if (dropped->second && prediction.sampled.status == Sampled::Status::kNotFinite) {
      results.ended_not_finite.push_back(prediction.sequence);
    }
  }
  for (Sequence* sequence : sequences_) {
    if (dropped_.contains(sequence)) continue;
    sequence->is_in_flight = false;
    if (sequence->has_token_in_slot()) sequence->tokens.pop_back();
  }
  return results;
}

}  // namespace graft
