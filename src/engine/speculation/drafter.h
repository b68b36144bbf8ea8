#pragma once

#include <span>
#include <vector>

#include "engine/scheduling/sequence.h"
#include "engine/speculation/step_time.h"

namespace graft {

struct Step;

// For each of a step's chunks, the tokens to verify after it.
using Drafts = std::vector<std::vector<TokenId>>;

// Guesses the next tokens of sequences. The step that verifies a guess samples every token as it
// would have without it, so a drafter decides only how many steps an answer takes. It keeps what it
// knows of a sequence in Sequence::draft_state, and must outlive the sequences.
class Drafter {
 public:
  explicit Drafter(int max_draft_tokens) : max_draft_tokens_(max_draft_tokens) {}
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  // Of one sequence in one step.
  [[nodiscard]] int max_draft_tokens() const { return max_draft_tokens_; }

  // Called for each step before it is launched. Returns at most `budget` tokens in all, each of
  // which can_follow() those before it, and sets is_drafting on the chunks' sequences.
  virtual Drafts propose(std::span<const Chunk> chunks, int budget) = 0;
  // May set the taps of a step that is about to run. `chunks` are in the order of its rows.
  virtual void tap(std::span<const Chunk> /*chunks*/, Step& /*step*/) {}
  // The step's results: first for each sequence that had a draft, and then for the whole step.
  virtual void record_draft(Sequence& /*sequence*/, int /*num_accepted*/) {}
  virtual void record_step(const StepTime& /*time*/) {}

  // As Scheduler's and Runner's methods of the same names, for a drafter with a cache of its own.
  virtual void reset_prefix_cache() {}
  virtual void release_cache() {}
  virtual void allocate_cache() {}

 private:
  int max_draft_tokens_;
};

// Whether a step can verify a draft after this chunk.
inline bool can_take_draft(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  return sequence.takes_drafts && !sequence.is_constrained && chunk.end == sequence.num_tokens() &&
         !sequence.output().empty();
}

// Whether `token` may follow `num_drafted` others. A draft stops short of its sequence's end.
inline bool can_follow(const Sequence& sequence, int num_drafted, TokenId token) {
  return sequence.num_tokens() + num_drafted + 1 < sequence.max_length && !sequence.stops_at(token);
}

}  // namespace graft
