#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache/cache_manager.h"
#include "engine/images/prompt_images.h"
#include "engine/pooling/pooling_job.h"
#include "graft/request.h"

namespace graft {

class LoraAdapter;

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

struct Prompt {
  std::vector<TokenId> tokens;
  PromptImages images;
};

// What a Drafter keeps for one sequence.
class DraftState {
 public:
  DraftState() = default;
  DraftState(const DraftState&) = delete;
  DraftState& operator=(const DraftState&) = delete;
  virtual ~DraftState() = default;

  // The sequence has stopped running for now. Frees whatever can be computed again.
  virtual void release() {}
};

// One choice of a request, on its way through the engine.
struct Sequence {
  RequestId id = 0;
  RequestId submission_id = 0;  // the first id of its submit() call
  std::int64_t priority = 0;
  // Shared with other choices. Its stop_token_ids include the end-of-sequence ids that apply.
  std::shared_ptr<const SamplingParams> params;
  std::shared_ptr<const LoraAdapter> adapter;
  std::uint64_t seed = 0;
  int choice_index = 0;
  bool scores_prompt = false;
  int max_length = 0;  // prompt and output

  // The prompt, shared among a request's choices until this one is first considered for admission.
  // While it is set, `tokens` and `images` are empty.
  std::shared_ptr<const Prompt> shared_prompt;
  // The prompt, then the output. The last is a token_in_slot() while a step in flight samples it.
  std::vector<TokenId> tokens;
  int num_prompt_tokens = 0;
  PromptImages images;
  std::vector<TokenLogprobs> prompt_logprobs;  // so far, until they are sent

  std::optional<PoolingJob> pooling;  // unset if it generates
  // The index of the first token that `adapter` applies to. It is 0 except for an aLoRA, and beyond
  // any sequence for an aLoRA that the prompt does not invoke.
  int adapter_start = 0;
  const LoraAdapter* dormant_adapter = nullptr;  // applies before adapter_start

  // A constrained sequence is sampled once it has both its logits and its mask. Whichever comes
  // first is stored here.
  bool is_constrained = false;
  bool holds_logits = false;
  std::unique_ptr<OwnedTensor> held_logits;  // the buffer is reused for each token
  std::vector<std::uint32_t> mask;

  bool takes_drafts = true;
  bool is_drafting = false;  // the drafter needs its next token before the next step is scheduled
  std::unique_ptr<DraftState> draft_state;
  // The number of draft tokens at the end of `tokens`, between add_draft() and settle().
  int num_draft_tokens = 0;

  // The scheduler's state. Tokens before num_computed are in the cache.
  int num_computed = 0;
  bool is_extra = false;
  std::uint64_t arrival_order = 0;  // ascends in order of arrival
  int num_cached_tokens = 0;
  bool was_preempted = false;
  bool was_skipped = false;   // by an image or a shorter prompt, since its latest chunk
  bool is_in_flight = false;  // it has a chunk in a step whose results are yet to be collected
  CacheHold cache;
  Clock::time_point arrival_time = Clock::now();
  std::optional<Clock::time_point> start_time;

  // Copies shared_prompt into `tokens` and `images`, unless that has been done.
  void copy_prompt() {
    if (!shared_prompt) return;
    tokens = shared_prompt->tokens;
    images = shared_prompt->images;
    shared_prompt.reset();
  }

  [[nodiscard]] Task task() const { return pooling ? pooling->task : Task::kGenerate; }
  [[nodiscard]] int num_tokens() const {
    return shared_prompt ? num_prompt_tokens : static_cast<int>(tokens.size());
  }
  [[nodiscard]] int num_settled_tokens() const { return num_tokens() - num_draft_tokens; }
  [[nodiscard]] bool has_token_in_slot() const { return tokens.back() < 0; }
  [[nodiscard]] std::span<const TokenId> prompt() const {
    return std::span(tokens).first(num_prompt_tokens);
  }
  [[nodiscard]] std::span<const TokenId> output() const {
    return std::span(tokens).subspan(num_prompt_tokens);
  }
  [[nodiscard]] const LoraAdapter* adapter_at(int index) const {
    return index >= adapter_start ? adapter.get() : dormant_adapter;
  }
  [[nodiscard]] bool stops_at(TokenId token) const {
    return std::ranges::count(params->stop_token_ids, token) > 0;
  }

  // The first token whose logits or hidden state is needed. A prefix cache hit must end before it.
  [[nodiscard]] int first_logits_index() const {
    if (pooling) return pooling->pooled.begin;
    const bool is_scoring_prompt = scores_prompt && num_tokens() == num_prompt_tokens;
    return is_scoring_prompt ? static_cast<int>(prompt_logprobs.size()) : num_settled_tokens() - 1;
  }
};

// Tokens [begin, end) of a sequence, to be computed in one step.
struct Chunk {
  Sequence* sequence = nullptr;
  int begin = 0;
  int end = 0;
  std::optional<StateSpan> state;  // if the model has recurrent layers
};

}  // namespace graft
