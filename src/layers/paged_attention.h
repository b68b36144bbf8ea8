#pragma once

#include <optional>

#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

struct HeadShape {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;

  [[nodiscard]] int query_size() const { return num_heads * head_dim; }
  [[nodiscard]] int kv_size() const { return num_kv_heads * head_dim; }
};

// Causal attention over this step's tokens and those that the cache holds.
class PagedAttention {
 public:
  // `scope` is the attention block, where a checkpoint may keep scales for the cache.
  PagedAttention(const WeightScope& scope, const HeadShape& heads, std::optional<int> window,
                 CachePlan& cache_plan);

  Tensor operator()(const Step& step, Tensor q, Tensor k, Tensor v) const;

 private:
  CacheSlot cache_slot_;
  float scale_;
  std::optional<int> window_;
};

}  // namespace graft
