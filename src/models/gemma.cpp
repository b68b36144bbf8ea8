#include "models/gemma.h"

#include <cmath>

namespace graft {

void set_up_gemma(DecoderBuilder& decoder) {
  decoder.read_attention_bias();
  decoder.attention.qk_norm = AttentionConfig::QkNorm::kBeforeRope;
  decoder.spec.embedding_scale = static_cast<float>(std::sqrt(decoder.spec.hidden_size));
  decoder.spec.logit_cap = find_positive(decoder.parts.config, "final_logit_softcapping");
}

Config rope_object_for(const Config& config, const char* layer_type, const char* fallback) {
  if (const auto all = config.child("rope_parameters")) {
    if (const auto object = all->child(layer_type)) return *object;
    if (all->contains("rope_type") || all->contains("rope_theta")) {
      config.fail("rope_parameters",
                  "is not keyed by layer type, so it is unclear which layers it is for. Put its "
                  "values under full_attention and sliding_attention.");
    }
  }
  return Config::parse(fallback, config.file_name());
}

GemmaLayer::GemmaLayer(const DecoderBuilder& decoder, int index, std::unique_ptr<TokenMixer> mixer,
                       std::unique_ptr<FeedForward> mlp)
    : DecoderLayer(decoder.layer(index), decoder.spec.hidden_size, decoder.spec.norm,
                   std::move(mixer), std::move(mlp), "pre_feedforward_layernorm"),
      post_attention_layernorm_(decoder.layer(index) / "post_attention_layernorm",
                                decoder.spec.hidden_size, decoder.spec.norm),
      post_feedforward_layernorm_(decoder.layer(index) / "post_feedforward_layernorm",
                                  decoder.spec.hidden_size, decoder.spec.norm) {}

void GemmaLayer::finish(const Rows& rows, Tensor hidden, Tensor mixed,
                        Tensor /*side_inputs*/) const {
  rows.backend->add_to(hidden, post_attention_layernorm_(rows, project(rows, mixed)));
  const Tensor mlp = join_mlp(rows, hidden, feed_forward(rows, hidden));
  rows.backend->add_to(hidden, post_feedforward_layernorm_(rows, mlp));
}

}  // namespace graft
