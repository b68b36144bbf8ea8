#pragma once

#include "engine/speculation/drafter.h"
#include "engine/speculation/prompt_lookup.h"

namespace graft {

// Drafts by PromptLookup, which costs nothing but the rows that verify its tokens.
class LookupDrafter final : public Drafter {
 public:
  // `rows_per_weight_read` is from BackendTraits.
  LookupDrafter(const LookupSettings& settings, int rows_per_weight_read)
      : Drafter(settings.num_speculative_tokens),
        settings_(settings),
        rows_per_weight_read_(rows_per_weight_read) {}

  Drafts propose(std::span<const Chunk> chunks, int budget) override;

 private:
  LookupSettings settings_;
  int rows_per_weight_read_;
};

}  // namespace graft
