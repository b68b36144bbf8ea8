#include "models/decoder.h"
#include "models/families.h"

namespace graft {
namespace {

DecoderConfig read_qwen_config(const Config& config, std::optional<int> default_head_dim) {
  DecoderConfig decoder = read_decoder_config(config, {.vocab_size = 151936,
                                                       .intermediate_size = 22016,
                                                       .max_position_embeddings = 32768,
                                                       .num_key_value_heads = 32,
                                                       .head_dim = default_head_dim});
  if (config.get("use_sliding_window", false)) {
    assign_windows(config, read_sliding_window(config), config.get("max_window_layers", 28),
                   decoder);
  } else {
    assign_windows(config, std::nullopt, 0, decoder);
  }
  return decoder;
}

}  // namespace

std::unique_ptr<Model> make_qwen2(const ModelParts& parts) {
  DecoderConfig decoder = read_qwen_config(parts.config, std::nullopt);
  decoder.qkv_bias = true;
  return make_decoder(decoder, parts);
}

std::unique_ptr<Model> make_qwen3(const ModelParts& parts) {
  DecoderConfig decoder = read_qwen_config(parts.config, 128);
  decoder.qkv_bias = decoder.o_bias = parts.config.get("attention_bias", false);
  decoder.qk_norm = true;
  return make_decoder(decoder, parts);
}

}  // namespace graft
