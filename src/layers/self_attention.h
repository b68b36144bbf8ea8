#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "layers/blocks.h"
#include "layers/linear.h"
#include "layers/norms.h"
#include "layers/paged_attention.h"

namespace graft {

// Transforms queries, keys or values, perhaps in place. `angles` is as in TokenMixer::mix.
using HeadOp = std::function<Tensor(const Rows& rows, Tensor x, std::span<const Tensor> angles)>;

template <class AnyNorm>
HeadOp normalize_with(const AnyNorm& norm) {
  return [norm](const Rows& rows, Tensor x, std::span<const Tensor>) { return norm(rows, x); };
}

// Where the inputs of attention come from. Several may be parts of one fused module.
struct QkvColumns {
  OutputColumns q;
  OutputColumns k;  // unset in a layer that borrows its cache, as is v
  OutputColumns v;
  OutputColumns gate;  // if set, its sigmoid multiplies the attention's output
};

// Projections, any number of ops on the heads, PagedAttention, and an output projection.
class SelfAttention final : public TokenMixer {
 public:
  // Each list is applied in order.
  struct HeadOps {
    std::vector<HeadOp> queries, keys, values;
  };

  SelfAttention(const QkvColumns& qkv, HeadOps ops, PagedAttention attention, Linear o_proj)
      : qkv_(qkv), ops_(std::move(ops)), attention_(attention), o_proj_(o_proj) {}

  [[nodiscard]] CacheSlot cache_slot() const { return attention_.cache_slot(); }

  [[nodiscard]] std::vector<const Module*> readers() const override;
  [[nodiscard]] Tensor mix(const Step& step, Tensor x,
                           std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor mix_output_rows(const Step& step, Tensor x,
                                       std::span<const Tensor> angles) const override;
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const override {
    return o_proj_(rows, mixed);
  }
  [[nodiscard]] bool writes_cache() const override { return !attention_.config().borrowed; }

 private:
  // Takes the projected q, k, v and gate. Those that are absent have no rows.
  Tensor attend(const Step& step, const std::array<Tensor, 4>& projected,
                std::span<const Tensor> angles) const;

  QkvColumns qkv_;
  HeadOps ops_;
  PagedAttention attention_;
  Linear o_proj_;
};

// Composes a SelfAttention. Whatever a family leaves unset is declared by build() under Llama's
// names: q_proj, k_proj, v_proj and o_proj.
struct AttentionBuilder {
  // These four append to the ops on queries and keys.
  AttentionBuilder& apply(const HeadOp& op);
  AttentionBuilder& normalize_heads(const NormConfig& norm, const char* q_name = "q_norm",
                                    const char* k_name = "k_norm");
  // `rope` is an index into DecoderSpec::ropes, and `pairs_neighbours` is as in Rotation.
  AttentionBuilder& rotate(int rope = 0, bool pairs_neighbours = false);
  // Multiplies each query by DecoderSpec::query_factor of its position.
  AttentionBuilder& scale_queries();

  // Takes q, k and v, in that order, from the outputs of one module.
  AttentionBuilder& fuse_qkv(const Linear& fused);
  // Declares a projection of the layer's input, with a bias if `qkv_bias`.
  [[nodiscard]] Linear projection(const char* name, int outputs) const {
    return {scope / name, outputs, hidden_size, qkv_bias};
  }

  // Call it once.
  std::unique_ptr<SelfAttention> build();

  WeightScope scope;
  CachePlan* cache_plan = nullptr;
  int hidden_size = 0;
  AttentionConfig config;
  bool qkv_bias = false;
  bool o_bias = false;
  QkvColumns qkv;
  SelfAttention::HeadOps ops;
  std::optional<Parameter> sinks;
  std::optional<Linear> o_proj;
};

}  // namespace graft
