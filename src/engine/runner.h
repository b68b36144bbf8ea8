#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "cache/kv_cache.h"
#include "engine/followers.h"
#include "engine/pooling/pooler.h"
#include "engine/scheduling/sequence.h"
#include "engine/speculation/drafter.h"
#include "models/model.h"

namespace graft {

// Logits are computed for this many rows at a time, which bounds their memory.
inline constexpr int kLogitRows = 128;

// The result for one output row: the sampled token, or the logprob of the next prompt token. For a
// pooling request, the result of a chunk.
struct Prediction {
  Sequence* sequence = nullptr;
  bool is_prompt_token = false;
  Sampled sampled;
  PooledPart pooled;
};

// Work that has been handed to the backend, and whose results nobody has waited for yet.
struct Launched {
  struct NextToken {
    Sequence* sequence = nullptr;
    TokenId in_slot = 0;
  };

  // Whether the next step can be launched before this one is collected. If so, `next_tokens` holds
  // a token_in_slot() placeholder for each token that this step samples.
  bool allows_overlap = false;
  std::vector<NextToken> next_tokens;
  std::vector<Pending<std::vector<Prediction>>> parts;
};

// Turns the scheduler's chunks into forward passes, and their logits into tokens.
class Runner {
 public:
  // The references must outlive the runner, as must `followers` unless it is null. `check_weights`
  // is called before and after each pass, and throws if the backend's weights have changed.
  Runner(
      const Model& model, const ModuleTable& modules, Backend& backend, KvCache cache,
      LogprobsMode logprobs_mode, Followers* followers, std::function<void()> check_weights = [] {})
      : model_(model),
        backend_(backend),
        cache_(std::move(cache)),
        logprobs_mode_(logprobs_mode),
        followers_(followers),
        pooler_(model, modules, backend, followers),
        check_weights_(std::move(check_weights)) {}

  // Whether a step can be abandoned midway. With other ranks it cannot, as they would wait forever.
  [[nodiscard]] bool can_give_up() const { return followers_ == nullptr; }
  // Submits the ops that an abandoned step had queued, so that their memory is freed.
  void abandon_step() { backend_.submit(); }
  [[nodiscard]] bool is_asynchronous() const { return backend_.traits().is_asynchronous; }

  void copy_blocks(const std::vector<BlockCopy>& copies);
  // Nothing may be launched between these two. Both do nothing when repeated.
  void release_cache();
  void allocate_cache();

  // Launches one forward pass over the chunks, without waiting for it. A constrained sequence's
  // logits are saved in held_logits instead of sampled, so that its mask can be computed meanwhile.
  // For a sequence with n draft tokens, n + 1 tokens are sampled: one after each prefix of the
  // draft, as if that prefix had been accepted. `drafter` may be null.
  Launched launch(std::vector<Chunk> chunks, Drafter* drafter);
  // Samples from the held logits of the sequences that are no longer waiting for a mask.
  Launched launch_held(std::span<Sequence* const> sequences);
  // Waits once for all the results. A sequence's predictions come together and in order.
  static std::vector<Prediction> collect(const Launched& launched);

 private:
  // An output row: the token at `index` of a sequence, whose logits are needed.
  struct OutputRow {
    Sequence* sequence = nullptr;
    int index = 0;

    // Whether the next token is to be sampled, as opposed to being a known prompt token.
    [[nodiscard]] bool samples_next_token() const {
      return index + 1 >= sequence->num_settled_tokens();
    }
  };

  static void append(const Chunk& chunk, Step& step, std::vector<OutputRow>& output_rows);
  void append_features(std::span<const Chunk> chunks, Step& step);
  template <class Work>
  void for_each_slice(std::span<const OutputRow> output_rows, const Work& work);
  [[nodiscard]] bool allows_overlap(std::span<const OutputRow> output_rows) const;
  void predict(std::span<const OutputRow> output_rows, Tensor logits, Launched& launched);
  void pool(std::span<const Chunk> chunks, Tensor hidden, Launched& launched);
  void hold(Sequence& sequence, Tensor logits);
  void sample(std::span<const OutputRow> output_rows, Tensor logits, Launched& launched);
  [[nodiscard]] SampleOp sample_op(const OutputRow& row) const;

  const Model& model_;
  Backend& backend_;
  KvCache cache_;
  LogprobsMode logprobs_mode_;
  Followers* followers_;
  Pooler pooler_;
  std::function<void()> check_weights_;
  int first_slot_ = 0;  // of the half of the token slots that the latest step writes
};

}  // namespace graft
