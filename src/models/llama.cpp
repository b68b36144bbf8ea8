#include "models/families.h"

namespace graft {

DecoderSpec make_llama(const FamilyParts& parts) {
  DecoderBuilder decoder(
      parts, {.vocab_size = 32000, .intermediate_size = 11008, .max_position_embeddings = 2048});
  decoder.read_rope();
  decoder.read_attention_bias();
  const bool mlp_bias = parts.config.get("mlp_bias", false);
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer({decoder.self_attn(index).rotate().build(), decoder.mlp(index, mlp_bias)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
