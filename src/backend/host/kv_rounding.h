#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/operands.h"

namespace graft {

// The entry of KvLayout::key_scales or value_scales that applies to a head.
float scale_of_head(const std::vector<float>& scales, int head);

// Quantizes one head of one token's key or value to an 8-bit type, writing a code every `stride`
// bytes. Returns the dequantization scale, or NaN if a value was not finite. The FP8 types divide
// by `fp8_scale` and saturate.
float round_kv(KvType type, float fp8_scale, std::span<const float> values, std::uint8_t* codes,
               std::size_t stride);

float decode_kv(KvType type, std::uint8_t code);

}  // namespace graft
