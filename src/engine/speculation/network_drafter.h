#pragma once

#include <memory>
#include <optional>

#include "engine/speculation/draft_policy.h"
#include "engine/speculation/draft_runner.h"
#include "engine/speculation/drafter.h"

namespace graft {

// While it is not drafting, a head lets this many rows gather before it reads its weights for them.
inline constexpr int kLazyHeadRows = 32;

// Drafts with a model or a head, as far as the policy says that it pays.
//
// A model reads a sequence only once it is to draft for it. A head cannot wait, since the target's
// states would be gone, so it follows a sequence from its prompt on or not at all.
class NetworkDrafter final : public Drafter {
 public:
  // With no policy, every sequence gets as long a draft as there is room for.
  NetworkDrafter(std::unique_ptr<DraftRunner> runner, std::optional<DraftPolicy> policy,
                 int max_draft_tokens)
      : Drafter(max_draft_tokens), runner_(std::move(runner)), policy_(std::move(policy)) {}

  Drafts propose(std::span<const Chunk> chunks, int budget) override;
  void tap(std::span<const Chunk> chunks, Step& step) override;
  void record_draft(Sequence& sequence, int num_accepted) override;
  void record_step(const StepTime& time) override;

  void reset_prefix_cache() override { runner_->reset_prefix_cache(); }
  void release_cache() override { runner_->release_cache(); }
  void allocate_cache() override { runner_->allocate_cache(); }

 private:
  Track* follow(Sequence& sequence);
  [[nodiscard]] bool is_behind(const Track& track) const;
  DraftPolicy::Plan plan(std::span<const Chunk> chunks, std::span<Track* const> tracks);
  void catch_up(std::span<Track* const> chosen);
  void draft(std::span<Track* const> chosen, const DraftPolicy::Plan& plan, int budget);
  void prune(const DraftPolicy::Plan& plan, std::vector<Track*>& tracks) const;

  std::unique_ptr<DraftRunner> runner_;
  std::optional<DraftPolicy> policy_;
  int num_tapped_prompt_rows_ = 0;  // that have not been charged for
};

}  // namespace graft
