#pragma once

namespace graft {

// What one of the target's steps computed, and how long that took.
struct StepTime {
  int num_sequences = 0;
  int num_tokens = 0;  // drafts included
  int num_draft_tokens = 0;
  double seconds = 0.0;
};

}  // namespace graft
