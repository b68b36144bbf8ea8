#include "models/families.h"
#include "models/mixtures.h"

namespace graft {

DecoderSpec make_glm4_moe(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, {.vocab_size = 151552,
                                 .intermediate_size = 10944,
                                 .num_hidden_layers = 46,
                                 .num_attention_heads = 96,
                                 .num_key_value_heads = 8,
                                 .max_position_embeddings = 131072,
                                 .rms_norm_eps = 1e-5});
  decoder.read_rope({.share = 0.5});
  decoder.qkv_bias = parts.config.get("attention_bias", false);
  const bool has_head_norms = parts.config.get("use_qk_norm", false);
  const GroupedMlps mlps(
      decoder,
      {.n_routed_experts = 128, .moe_intermediate_size = 1408, .first_k_dense_replace = 1});
  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionBuilder attention = decoder.self_attn(index);
    if (has_head_norms) attention.normalize_heads(decoder.spec.norm);
    decoder.add_layer({attention.rotate().build(), mlps(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
