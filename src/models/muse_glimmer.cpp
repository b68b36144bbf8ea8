#include <cmath>

#include "models/families.h"

namespace graft {

DecoderSpec make_muse_glimmer(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 202048,
                                 .hidden_size = 6656,
                                 .intermediate_size = 19968,
                                 .num_hidden_layers = 52,
                                 .num_key_value_heads = 2,
                                 .head_dim = 128,
                                 .max_position_embeddings = 131072,
                                 .rms_norm_eps = 1e-5,
                                 .keys = {.activation = "hidden_activation"}});
  decoder.read_rope();
  decoder.read_attention_bias();
  decoder.spec.embedding_norm_eps = decoder.spec.norm.eps;
  decoder.spec.logit_transform = {read_positive(config, "output_multiplier", 1 / std::sqrt(26.0)),
                                  read_positive(config, "final_logit_softcapping", 20)};
  decoder.layer_form.use_sandwich_norms();
  decoder.layer_form.norm.kind = NormKind::kRmsPlusOne;  // unlike the last norm
  decoder.layer_form.output_norm_eps = read_positive(config, "post_norm_eps", 1e-8);
  const HeadShape heads = decoder.attention.heads;
  decoder.attention.scale = read_positive(config, "qk_scale_factor", 3.87) /
                            std::sqrt(static_cast<float>(heads.head_dim));
  const HeadOp head_norm = normalize_with(
      PlainRmsNorm(parts.scope.table->backend(), heads.head_dim, decoder.spec.norm.eps));

  // By default every fourth layer, counted from the last, sees all tokens and has no RoPE.
  std::vector<bool> has_rope(decoder.num_layers);
  for (int i = 0; i < decoder.num_layers; ++i) has_rope[i] = (decoder.num_layers - 1 - i) % 4 != 0;
  const auto windows =
      read_windows(config, read_window_size(config, "sliding_window", 2048), has_rope);
  if (const auto thetas = config.find<std::vector<double>>("layer_rope_theta")) {
    require_one_for_each_layer(config, "layer_rope_theta", thetas->size(), decoder.num_layers);
    for (int i = 0; i < decoder.num_layers; ++i) has_rope[i] = (*thetas)[i] != 0;
  }

  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window = windows[index];
    AttentionBuilder attention = decoder.self_attn(index).apply(head_norm);
    if (has_rope[index]) attention.rotate();
    attention.qkv.gate =
        Linear(attention.scope / "gate_proj", heads.query_size(), attention.hidden_size, false)
            .columns();
    decoder.add_layer({attention.build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
