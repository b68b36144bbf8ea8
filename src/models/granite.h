#pragma once

#include <memory>

#include "models/decoder_builder.h"

// What the Granite families share.

namespace graft {

inline constexpr DecoderDefaults kGraniteDefaults = {
    .vocab_size = 32000, .intermediate_size = 11008, .max_position_embeddings = 2048};

// Reads the attention's bias, and the multipliers of embeddings, scores, residuals and logits.
void set_up_granite(DecoderBuilder& decoder);

// The layer's "block_sparse_moe", beside a shared expert unless that is null.
std::unique_ptr<FeedForward> make_granite_mixture(const DecoderBuilder& decoder, int index,
                                                  std::unique_ptr<FeedForward> shared = nullptr);

}  // namespace graft
