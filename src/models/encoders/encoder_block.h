#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "layers/blocks.h"
#include "layers/linear.h"
#include "layers/norms.h"

namespace graft {

// What the attention of every layer reads in one step.
struct AttentionContext {
  // Consecutive inputs that share a distance bias.
  struct Run {
    TokenRange rows;
    std::vector<TokenRange> inputs;  // counted from the run's first row
    Tensor distance_bias;            // as in WholeAttentionOp
  };

  std::vector<Run> runs;
  std::vector<Tensor> angles;  // for each of the model's RoPEs
};

// Bidirectional self-attention within each input, with no cache.
struct EncoderAttention {
  std::array<OutputColumns, 3> qkv;
  Linear output;
  int head_dim = 0;
  std::optional<int> reach;  // as in WholeAttentionOp
  std::optional<int> rope;   // an index into AttentionContext::angles

  // Writes the heads' results into `mixed`. The output projection is left to the caller.
  void mix(const Rows& rows, Tensor x, const AttentionContext& context, Tensor mixed) const;
};

// One layer of a text encoder: attention and then an MLP, each with a residual and a LayerNorm.
struct EncoderBlock {
  EncoderAttention attention;
  std::optional<LayerNorm> attention_norm;  // only a pre-norm layer may lack it
  std::unique_ptr<FeedForward> mlp;
  LayerNorm mlp_norm;
  // Whether a norm applies to its branch's input, and not to the sum after the branch.
  bool is_pre_norm = false;

  // The part that needs all of an input's rows, as a new tensor.
  [[nodiscard]] Tensor mix(const Rows& rows, Tensor hidden, const AttentionContext& context) const;
  // The rest, which treats each row alone. Updates `hidden` in place.
  void finish(const Rows& rows, Tensor hidden, Tensor mixed) const;
};

}  // namespace graft
