#include "models/decoder.h"
#include "models/families.h"

namespace graft {

std::unique_ptr<Model> make_mistral(const ModelParts& parts) {
  DecoderConfig decoder = read_decoder_config(parts.config, {.vocab_size = 32000,
                                                             .intermediate_size = 14336,
                                                             .max_position_embeddings = 131072,
                                                             .num_key_value_heads = 8});
  assign_windows(parts.config, read_sliding_window(parts.config), 0, decoder);
  return make_decoder(decoder, parts);
}

}  // namespace graft
