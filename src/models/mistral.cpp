#include "models/families.h"

namespace graft {

DecoderSpec make_mistral(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, {.vocab_size = 32000,
                                 .intermediate_size = 14336,
                                 .num_key_value_heads = 8,
                                 .max_position_embeddings = 131072});
  decoder.read_rope();
  const auto window = read_window_size(parts.config, "sliding_window", 4096);
  decoder.add_dense_layers(false, window,
                           read_layer_types(parts.config, window ? "sliding_attention" : "",
                                            std::vector<bool>(decoder.num_layers, true)));
  return std::move(decoder.spec);
}

}  // namespace graft
