#include "models/decoder.h"
#include "models/families.h"

namespace graft {

std::unique_ptr<Model> make_llama(const ModelParts& parts) {
  DecoderConfig decoder = read_decoder_config(
      parts.config,
      {.vocab_size = 32000, .intermediate_size = 11008, .max_position_embeddings = 2048});
  decoder.qkv_bias = decoder.o_bias = parts.config.get("attention_bias", false);
  decoder.mlp_bias = parts.config.get("mlp_bias", false);
  return make_decoder(decoder, parts);
}

}  // namespace graft
