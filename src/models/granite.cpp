#include "models/granite.h"

#include <utility>

#include "models/families.h"
#include "models/mixtures.h"

namespace graft {

void set_up_granite(DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  decoder.read_attention_bias();
  decoder.spec.embedding_scale = read_positive(config, "embedding_multiplier", 1);
  decoder.attention.scale = read_positive(config, "attention_multiplier", 1);
  decoder.layer_form.residual_scale = read_positive(config, "residual_multiplier", 1);
  decoder.spec.logit_transform.scale = 1 / read_positive(config, "logits_scaling", 1);
}

std::unique_ptr<FeedForward> make_granite_mixture(const DecoderBuilder& decoder, int index,
                                                  std::unique_ptr<FeedForward> shared) {
  const ExpertsConfig experts =
      decoder.experts(read_size(decoder.parts.config, "num_local_experts", 8, kMaxCount),
                      "num_experts_per_tok", 2, decoder.intermediate_size);
  const WeightScope scope = decoder.layer(index) / "block_sparse_moe";
  const Router router(scope.first_of({"router.layer", "router"}), experts);
  return std::make_unique<SparseMlp>(router, Experts(scope / "experts", experts),
                                     std::move(shared));
}

DecoderSpec make_granite(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, kGraniteDefaults);
  set_up_granite(decoder);
  decoder.read_rope();
  const bool mlp_bias = parts.config.get("mlp_bias", false);
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer({decoder.self_attn(index).rotate().build(), decoder.mlp(index, mlp_bias)});
  }
  return std::move(decoder.spec);
}

DecoderSpec make_granite_moe(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, kGraniteDefaults);
  set_up_granite(decoder);
  decoder.read_rope();
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer(
        {decoder.self_attn(index).rotate().build(), make_granite_mixture(decoder, index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
