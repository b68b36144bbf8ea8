#include "models/families.h"

namespace graft {

DecoderSpec make_llama(const FamilyParts& parts) {
  DecoderBuilder decoder(
      parts, {.vocab_size = 32000, .intermediate_size = 11008, .max_position_embeddings = 2048});
  decoder.read_rope();
  decoder.read_attention_bias();
  decoder.add_dense_layers(parts.config.get("mlp_bias", false));
  return std::move(decoder.spec);
}

}  // namespace graft
