#include "models/families.h"

namespace graft {

DecoderSpec make_olmo3(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 50304,
                                 .intermediate_size = 11008,
                                 .max_position_embeddings = 2048,
                                 .rms_norm_eps = 1e-5});
  decoder.read_attention_bias();
  decoder.read_full_and_sliding_ropes({.theta = 5e5}, {.theta = 5e5});
  decoder.layer_form.mixer = {.output = "post_attention_layernorm"};
  decoder.layer_form.mlp = {.output = "post_feedforward_layernorm"};
  const auto is_sliding =
      read_layer_types(config, "sliding_attention", all_but_every(4, decoder.num_layers));
  const auto window = read_window_size(config, "sliding_window", 4096);
  const HeadShape heads = decoder.attention.heads;

  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window.window = is_sliding[index] ? window : std::nullopt;
    AttentionBuilder attention = decoder.self_attn(index);
    // These norms span all heads together.
    attention.ops.queries = {
        normalize_with(RmsNorm(attention.scope / "q_norm", heads.query_size(), decoder.spec.norm))};
    attention.ops.keys = {
        normalize_with(RmsNorm(attention.scope / "k_norm", heads.kv_size(), decoder.spec.norm))};
    decoder.add_layer({attention.rotate(is_sliding[index] ? 1 : 0).build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
