#pragma once

#include <optional>

#include "layers/blocks.h"
#include "layers/linear.h"
#include "layers/norms.h"

namespace graft {

struct LatentAttentionConfig {
  int hidden_size = 0;
  LatentShape heads;
  int rotated_dim = 0;            // of each query head, and of the one key that they share
  int latent_dim = 0;             // kv_lora_rank
  std::optional<int> query_rank;  // q_lora_rank; unset if one matrix gives the queries
  float norm_eps = 0.0F;          // of the two low-rank activations
  bool has_bias = false;          // in q_a_proj, kv_a_proj_with_mqa and o_proj
  bool pairs_neighbours = false;  // as in Rotation
  float scale = 1.0F;             // of the scores
};

// DeepSeek's multi-head latent attention (MLA), with the model's first RoPE. The cache holds only
// each token's normalized latent and rotated key.
class LatentAttention final : public TokenMixer {
 public:
  // Throws OptionError if the plan's cache type cannot hold latents.
  LatentAttention(const WeightScope& scope, const LatentAttentionConfig& config, CachePlan& plan);

  [[nodiscard]] std::vector<const Module*> readers() const override {
    return {&q_proj_.module(), &kv_a_proj_.module()};
  }
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor mix_output_rows(const Step& step, Tensor x,
                                       std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return o_proj_(rows, mixed);
  }

 private:
  struct QueryExpansion {
    RmsNorm norm;
    Linear q_b_proj;
  };

  // Normalizes the latents and rotates the keys of kv_a_proj's output, in place.
  void encode(const Rows& rows, Tensor latents, Tensor angles) const;
  // `queries` is q_proj_'s output, with no rows if the call only stores the latents. `latents` has
  // none if the cache has them already.
  Tensor attend(const Step& step, Tensor queries, Tensor latents, Tensor angles) const;

  LatentAttentionConfig config_;
  CacheSlot cache_slot_;
  Linear q_proj_;  // q_a_proj, if an expansion follows
  std::optional<QueryExpansion> q_expansion_;
  Linear kv_a_proj_;
  RmsNorm kv_a_layernorm_;
  const Module* kv_b_proj_;
  Linear o_proj_;
};

}  // namespace graft
