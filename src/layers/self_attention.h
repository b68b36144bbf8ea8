#pragma once

#include <cstdint>
#include <optional>

#include "layers/blocks.h"
#include "layers/head_shape.h"
#include "layers/linear.h"
#include "layers/norms.h"

namespace graft {

struct AttentionConfig {
  enum class QkNorm : std::uint8_t { kNone, kBeforeRope, kPlainAfterRope };

  int hidden_size = 0;
  HeadShape heads;
  NormConfig norm;
  bool qkv_bias = false;
  bool o_bias = false;

  std::optional<int> rope = 0;    // index into DecoderSpec::ropes; unset for no RoPE
  bool pairs_neighbours = false;  // as in Rotation
  QkNorm qk_norm = QkNorm::kNone;
  std::optional<float> scale;   // of the scores; unset is 1 / sqrt(head_dim)
  bool scales_queries = false;  // by DecoderSpec::query_factor(position)
  AttentionWindow attention_window;
  bool has_bidirectional_images = false;

  // Whether q_proj has, after each head's query, a gate for that head's output.
  bool has_output_gate = false;
  bool normalizes_values = false;
  bool values_come_from_k_proj = false;
  // For KV sharing: an earlier layer's cache, which this layer reads instead of having its own.
  std::optional<CacheSlot> borrowed;
};

// Causal attention over this step's tokens and those that the cache holds.
class SelfAttention final : public TokenMixer {
 public:
  SelfAttention(const WeightScope& scope, const AttentionConfig& config, CachePlan& plan);

  [[nodiscard]] CacheSlot cache_slot() const { return cache_slot_; }

  [[nodiscard]] std::vector<const Module*> readers() const override { return projections_; }
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor mix_output_rows(const Step& step, Tensor x,
                                       std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return o_proj_(rows, mixed);
  }
  [[nodiscard]] bool writes_cache() const override { return !config_.borrowed; }

 private:
  // Normalizes and rotates queries or keys.
  [[nodiscard]] Tensor encode(const Rows& rows, Tensor x, const std::optional<RmsNorm>& norm,
                              std::span<const Tensor> angles) const;
  // Takes the outputs of the projections. `k` and `v` have no rows if the cache has them already,
  // and `queries` has none if the call only stores `k` and `v`.
  Tensor attend(const Step& step, Tensor queries, Tensor k, Tensor v,
                std::span<const Tensor> angles) const;

  AttentionConfig config_;
  CacheSlot cache_slot_;
  std::vector<const Module*> projections_;  // those of q, k and v that the layer has
  Linear o_proj_;
  std::optional<RmsNorm> q_norm_, k_norm_;
  PlainRmsNorm plain_norm_;
};

}  // namespace graft
