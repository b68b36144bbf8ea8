#include "models/mixtures.h"

#include <fmt/format.h>

#include <utility>

namespace graft {

std::unique_ptr<FeedForward> make_mixture(const WeightScope& scope, const char* router_name,
                                          const ExpertsConfig& config,
                                          std::unique_ptr<FeedForward> shared) {
  const Router router(scope / router_name, config);
  return std::make_unique<SparseMlp>(router, Experts(scope / "experts", config), std::move(shared));
}

std::unique_ptr<FeedForward> make_qwen_mixture(const DecoderBuilder& decoder,
                                               const WeightScope& scope,
                                               const ExpertsConfig& config, int shared_width) {
  const Router router(scope / "gate", config);
  const Experts experts(scope / "experts", config);
  auto shared = decoder.mlp(scope / "shared_expert", shared_width);
  const Linear gate(scope / "shared_expert_gate", 1, decoder.spec.hidden_size, false);
  scope.table->keep_dense(gate.module().name);
  return std::make_unique<SparseMlp>(router, experts, std::move(shared), gate);
}

std::vector<bool> read_sparse_layers(const DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  auto is_sparse =
      all_but_every(read_size(config, "decoder_sparse_step", 1, kMaxCount), decoder.num_layers);
  is_sparse.flip();
  for (const int index :
       config.find<std::vector<int>>("mlp_only_layers").value_or(std::vector<int>())) {
    if (index >= 0 && index < decoder.num_layers) is_sparse[index] = false;
  }
  return is_sparse;
}

ExpertsConfig read_grouped_routing(const DecoderBuilder& decoder,
                                   const GroupedRoutingDefaults& defaults) {
  const Config& config = decoder.parts.config;
  const int num_experts =
      read_size(config, first_key_of(config, {"n_routed_experts", "num_local_experts"}),
                defaults.n_routed_experts, kMaxCount);
  ExpertsConfig experts = decoder.experts(
      num_experts, "num_experts_per_tok", defaults.num_experts_per_tok,
      read_size(config, "moe_intermediate_size", defaults.moe_intermediate_size, kMaxWidth));
  // DeepSeek's own code reads these two, though transformers does not.
  require_value(config, "scoring_func", "sigmoid");
  require_value(config, "topk_method", "noaux_tc");
  RouterSpec& router = experts.router;
  router.score =
      config.get("norm_topk_prob", true) ? RouterScore::kSigmoidOfPicked : RouterScore::kSigmoid;
  router.scale = read_positive(config, "routed_scaling_factor", defaults.routed_scaling_factor);
  router.num_groups = read_size(config, "n_group", defaults.n_group, num_experts);
  router.num_open_groups = read_size(config, "topk_group", defaults.topk_group, router.num_groups);
  if (num_experts % router.num_groups != 0) {
    config.fail("n_group", fmt::format("is {}, which does not divide the {} experts. Correct it.",
                                       router.num_groups, num_experts));
  }
  if (num_experts / router.num_groups * router.num_open_groups < router.num_picks) {
    config.fail("topk_group", fmt::format("leaves fewer than the {} experts that a token picks. "
                                          "Correct it.",
                                          router.num_picks));
  }
  return experts;
}

std::unique_ptr<FeedForward> make_grouped_mixture(const WeightScope& scope,
                                                  const ExpertsConfig& config,
                                                  std::unique_ptr<FeedForward> shared) {
  const Router router(scope / "gate", config);
  const Parameter bias(scope / "gate.e_score_correction_bias", {config.form.num_experts});
  return std::make_unique<SparseMlp>(
      router, Experts(scope / "experts", config, {.selection_bias = bias}), std::move(shared));
}

GroupedMlps::GroupedMlps(const DecoderBuilder& decoder, const GroupedRoutingDefaults& defaults)
    : decoder_(&decoder),
      config_(read_grouped_routing(decoder, defaults)),
      num_dense_(read_count(decoder.parts.config, "first_k_dense_replace",
                            defaults.first_k_dense_replace)),
      num_shared_(read_count(decoder.parts.config, "n_shared_experts", 1)) {
  const Config& config = decoder.parts.config;
  const int num_drafts =
      read_count(config, first_key_of(config, {"num_nextn_predict_layers", "num_mtp_layers"}), 1);
  for (int i = 0; i < num_drafts; ++i) {
    decoder.parts.scope.table->skip_tree(decoder.layer(decoder.num_layers + i).name,
                                         "the draft head changes no answer");
  }
}

std::unique_ptr<FeedForward> GroupedMlps::operator()(int index) const {
  if (index < num_dense_) return decoder_->mlp(index);
  const WeightScope scope = decoder_->layer(index) / "mlp";
  const std::size_t width = product(num_shared_, config_.form.intermediate_size);
  if (width > kMaxWidth)
    decoder_->parts.config.fail("n_shared_experts", "is too large. Correct it.");
  return make_grouped_mixture(
      scope, config_,
      width > 0 ? decoder_->mlp(scope / "shared_experts", static_cast<int>(width)) : nullptr);
}

}  // namespace graft
