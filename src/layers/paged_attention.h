#pragma once

#include <optional>

#include "layers/head_shape.h"
#include "layers/parameter.h"

namespace graft {

struct AttentionConfig {
  HeadShape heads;
  std::optional<float> scale;      // of the scores; unset is 1 / sqrt(head_dim)
  std::optional<float> score_cap;  // as in AttentionOp
  AttentionWindow attention_window;
  bool has_bidirectional_images = false;
  // For KV sharing: an earlier layer's cache, which this layer reads instead of having its own.
  std::optional<CacheSlot> borrowed;
  // If set, a token sees its whole input, or with a window the tokens that far away on either side.
  bool is_bidirectional = false;
};

// Causal attention over this step's tokens and those that the cache holds, with no projections. A
// bidirectional layer has no cache, unless it has a setting that only causal attention supports.
class PagedAttention {
 public:
  // `scope` is the attention's module, under which a checkpoint may keep scales for the cache.
  // `sinks` has a logit for each head.
  PagedAttention(const WeightScope& scope, const AttentionConfig& config, CachePlan& plan,
                 std::optional<Parameter> sinks = {});

  [[nodiscard]] const AttentionConfig& config() const { return config_; }
  [[nodiscard]] bool has_cache() const { return cache_slot_.has_value(); }
  [[nodiscard]] CacheSlot cache_slot() const { return cache_slot_.value_or(CacheSlot()); }

  // `k` and `v` have no rows if the cache has them already, and `q` has none if the call only
  // stores `k` and `v`.
  Tensor operator()(const Step& step, Tensor q, Tensor k, Tensor v) const;

 private:
  AttentionConfig config_;
  std::optional<CacheSlot> cache_slot_;
  std::optional<Parameter> sinks_;
};

}  // namespace graft
