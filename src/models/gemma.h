#pragma once

#include "models/decoder_builder.h"

// What Gemma 2, 3 and 4 share.

namespace graft {

inline constexpr DecoderDefaults kGemmaDefaults = {.vocab_size = 262208,
                                                   .hidden_size = 2304,
                                                   .intermediate_size = 9216,
                                                   .num_hidden_layers = 26,
                                                   .num_attention_heads = 8,
                                                   .num_key_value_heads = 4,
                                                   .head_dim = 256,
                                                   .max_position_embeddings = 131072,
                                                   .norm_kind = NormKind::kRmsPlusOne,
                                                   .activation = "gelu_pytorch_tanh",
                                                   .keys = {.activation = "hidden_activation"}};

// Reads the settings that all three have.
void set_up_gemma(DecoderBuilder& decoder);

}  // namespace graft
