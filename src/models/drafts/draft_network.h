#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "models/model.h"

namespace graft {

struct DraftShape {
  int num_embeddings = 0;
  int max_positions = std::numeric_limits<int>::max();
  bool has_grid_positions = false;  // whether it takes the target's M-RoPE positions
  // The target's hidden states that a head reads, as in Taps. Empty for a whole model.
  std::vector<int> tap_depths;
  // The share by which the taps lengthen the target's prefill.
  double tap_cost = 0.0;
  std::vector<TokenId> token_of_logit;  // empty: a logit's index is its token

  [[nodiscard]] bool is_head() const { return !tap_depths.empty(); }
};

// A network that guesses the target's tokens: a small model, or a head on the target's hidden
// states. A model's row i holds token i and predicts token i + 1. A head's row i holds the target's
// state at token i together with token i + 1, and predicts token i + 2. Where the target has not
// been yet, the head's own output at the row before stands in for that state. No adapter applies.
class DraftNetwork {
 public:
  DraftNetwork() = default;
  DraftNetwork(const DraftNetwork&) = delete;
  DraftNetwork& operator=(const DraftNetwork&) = delete;
  virtual ~DraftNetwork() = default;

  [[nodiscard]] const DraftShape& shape() const { return shape_; }

  // Makes one state of the target's states at tap_depths.
  [[nodiscard]] virtual Tensor fuse(const Rows& /*rows*/, std::span<const Tensor> taps) const {
    return taps.front();
  }
  // Returns the state after the step's output rows. Only a head reads `state`, and may overwrite
  // it.
  [[nodiscard]] virtual Tensor forward(const Step& step, Tensor state) const = 0;
  [[nodiscard]] virtual Tensor logits(const Rows& rows, Tensor state) const = 0;

 protected:
  DraftShape shape_;
};

// What a head is built on.
struct DraftTarget {
  const Config& config;
  const Module& embedding;
  std::function<const Module&()> head;  // may have to load a copy, so call it only if needed
};

// These declare their modules and caches to `parts`, and throw CheckpointError.
std::unique_ptr<DraftNetwork> make_draft_model(const ModelParts& parts);
std::unique_ptr<DraftNetwork> make_mtp_head(const ModelParts& parts, const DraftTarget& target);
std::unique_ptr<DraftNetwork> make_eagle3_head(const ModelParts& parts, const DraftTarget& target);

[[nodiscard]] bool is_eagle3(const Config& config);

// A new tensor with the columns of each part in turn.
inline Tensor join_columns(const Rows& rows, std::span<const Tensor> parts) {
  int width = 0;
  for (const Tensor part : parts) width += part.cols;
  const Tensor joined = rows.allocate(width);
  int first = 0;
  for (const Tensor part : parts) {
    rows.backend->place_columns(part, first, joined);
    first += part.cols;
  }
  return joined;
}

}  // namespace graft
