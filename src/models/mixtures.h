#pragma once

#include <memory>

#include "layers/sparse_mlp.h"
#include "models/decoder_builder.h"

// Mixtures of experts that several families share. These throw CheckpointError.

namespace graft {

// A router called `router_name` beside "experts", and a shared expert unless that is null.
std::unique_ptr<FeedForward> make_mixture(const WeightScope& scope, const char* router_name,
                                          const ExpertsConfig& config,
                                          std::unique_ptr<FeedForward> shared = nullptr);

// Qwen's, where "shared_expert_gate" scales a shared expert that is `shared_width` wide.
std::unique_ptr<FeedForward> make_qwen_mixture(const DecoderBuilder& decoder,
                                               const WeightScope& scope,
                                               const ExpertsConfig& config, int shared_width);

// For each layer, whether Qwen's decoder_sparse_step and mlp_only_layers give it experts.
std::vector<bool> read_sparse_layers(const DecoderBuilder& decoder);

// What transformers assumes for the keys of DeepSeek-V3's routing.
struct GroupedRoutingDefaults {
  int n_routed_experts = 0;
  int num_experts_per_tok = 8;
  int moe_intermediate_size = 0;
  int n_group = 1;
  int topk_group = 1;
  double routed_scaling_factor = 1;
  int first_k_dense_replace = 0;
};

// DeepSeek-V3's routing: sigmoid scores, picked from the best groups with a correction bias.
ExpertsConfig read_grouped_routing(const DecoderBuilder& decoder,
                                   const GroupedRoutingDefaults& defaults);

// The router "gate", with its correction bias, beside "experts". `shared` may be null.
std::unique_ptr<FeedForward> make_grouped_mixture(const WeightScope& scope,
                                                  const ExpertsConfig& config,
                                                  std::unique_ptr<FeedForward> shared);

// The MLPs of DeepSeek-V3 and GLM: a few dense ones, then grouped mixtures with shared experts.
class GroupedMlps {
 public:
  // Skips the draft layers that follow the last one. `decoder` must outlive this.
  GroupedMlps(const DecoderBuilder& decoder, const GroupedRoutingDefaults& defaults);

  std::unique_ptr<FeedForward> operator()(int index) const;

 private:
  const DecoderBuilder* decoder_;
  ExpertsConfig config_;
  int num_dense_;
  int num_shared_;
};

}  // namespace graft
