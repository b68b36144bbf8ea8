#include "backend/host/kv_rounding.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/small_floats.h"

namespace graft {
namespace {

std::uint8_t encode(KvType type, float value) {
  if (type == KvType::kFp8E4M3) return float_to_e4m3(value);
  if (type == KvType::kFp8E5M2) return float_to_e5m2(value);
  return static_cast<std::uint8_t>(std::lrint(value));
}

}  // namespace

float scale_of_head(const std::vector<float>& scales, int head) {
  if (scales.empty()) return 1.0F;
  return scales.size() == 1 ? scales.front() : scales.at(head);
}

float round_kv(KvType type, float fp8_scale, std::span<const float> values, std::uint8_t* codes,
               std::size_t stride) {
  float largest = std::numeric_limits<float>::min() * 127;
  for (const float value : values) {
    if (!std::isfinite(value)) return std::numeric_limits<float>::quiet_NaN();
    largest = std::max(largest, std::abs(value));
  }
  const float scale = type == KvType::kInt8 ? largest / 127 : fp8_scale;
  for (std::size_t i = 0; i < values.size(); ++i)
    codes[i * stride] = encode(type, values[i] / scale);
  return scale;
}

float decode_kv(KvType type, std::uint8_t code) {
  if (type == KvType::kFp8E4M3) return e4m3_to_float(code);
  if (type == KvType::kFp8E5M2) return e5m2_to_float(code);
  return static_cast<std::int8_t>(code);
}

}  // namespace graft
