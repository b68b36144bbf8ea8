#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "engine/loading/memory_plan.h"
#include "engine/speculation/draft_runner.h"
#include "engine/speculation/drafter.h"
#include "engine/speculation/loaded_draft.h"

namespace graft {

// Carries out --speculative-config while an engine starts: load(), plan() and make_drafter(), in
// this order. Drafts change no output, so a network that cannot be loaded or does not fit is left
// out, with a warning in `info`.
class Speculation {
 public:
  using Planner = std::function<MemoryPlan(const MemoryFacts& facts)>;

  // The references must outlive this, and this the drafter. Under tensor parallelism the network
  // runs whole on rank 0, so the other ranks take no part.
  Speculation(const EngineOptions& options, const LoadedModel& target, bool has_other_ranks,
              EngineInfo& info);

  // `facts` are the target's.
  void load(const MemoryFacts& facts, ThreadPool& pool);
  // Returns a plan whose `cache` is the target's part, and whose cache_bytes cover both.
  MemoryPlan plan(const MemoryFacts& facts, const Planner& planner);
  // Null if there is no speculation.
  [[nodiscard]] std::unique_ptr<Drafter> make_drafter() const;

 private:
  [[nodiscard]] MemoryFacts with_network(MemoryFacts facts) const;
  void give_up(const std::exception& cause);

  const EngineOptions& options_;
  const LoadedModel& target_;
  Backend& backend_;
  EngineInfo& info_;
  SpeculativeConfig config_;
  std::optional<LoadedDraft> draft_;
  DraftLimits limits_;
};

}  // namespace graft
