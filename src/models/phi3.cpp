#include "models/families.h"

namespace graft {

DecoderSpec make_phi3(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, {.vocab_size = 32064,
                                 .hidden_size = 3072,
                                 .intermediate_size = 8192,
                                 .max_position_embeddings = 4096,
                                 .rms_norm_eps = 1e-5});
  decoder.read_rope({.share = 1});
  decoder.attention.attention_window.window = read_window_size(parts.config, "sliding_window");
  decoder.mlp_names = {"gate_up_proj", "gate_up_proj"};
  for (int index = 0; index < decoder.num_layers; ++index) {
    AttentionBuilder attention = decoder.self_attn(index);
    attention.fuse_qkv(attention.projection("qkv_proj", decoder.attention.heads.qkv_size()));
    decoder.add_layer({attention.rotate().build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
