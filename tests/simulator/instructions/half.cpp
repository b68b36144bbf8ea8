// Arithmetic in float16 and bfloat16. A single half is computed as a pair whose upper member means
// nothing. float32 has over twice their precision, so rounding a sum or product twice is harmless.
#include <algorithm>

#include "instructions/families.h"
#include "instructions/floats.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

constexpr int kHalvesPerRow = 2 * kWarpSize;

enum Flag : uint32_t { kIsBfloat = 1, kSaturate = 2, kRelu = 4 };

// a * b + c, rounded to odd, so that the later rounding to 16 bits is the only one that counts.
// The product of two halves is exact in float32.
[[gnu::always_inline]] inline float fma_to_odd(float a, float b, float c) {
  const float product = a * b;
  const float sum = product + c;
  const float c_part = sum - product;
  const float error = (product - (sum - c_part)) + (c - c_part);
  const auto bits = std::bit_cast<uint32_t>(sum);
  const uint32_t truncated = bits - ((bits ^ std::bit_cast<uint32_t>(error)) >> 31);
  return std::bit_cast<float>(std::fabs(error) > 0 ? truncated | 1 : bits);
}

template <int kNumSources, typename Function>
Handler halfwise(Function) {
  return [](Warp& warp, const Instruction& instruction, LaneMask active) {
    const uint32_t flags = instruction.mode;
    const uint16_t* sources[kNumSources];
    for (int index = 0; index < kNumSources; ++index) {
      sources[index] = warp.operand<uint16_t>(instruction, index + 1);
    }
    uint32_t* result = warp.operand(instruction, 0);
    Row scratch;
    auto* halves = reinterpret_cast<uint16_t*>(active == kAllLanes ? result : scratch.lanes);
    // Eight at a time, so that the floats stay in the host's registers.
    for (int first = 0; first < kHalvesPerRow; first += 8) {
      alignas(32) float in[kNumSources][8];
      for (int index = 0; index < kNumSources; ++index) {
        widen_halves(sources[index] + first, in[index], 8, (flags & kIsBfloat) != 0);
      }
      alignas(32) float out[8];
#pragma GCC unroll 1
      for (int i = 0; i < 8; ++i) {
        out[i] = Function{}(in[0][i], in[1 % kNumSources][i], in[2 % kNumSources][i]);
      }
      if ((flags & (kSaturate | kRelu)) != 0) {
        for (float& x : out) x = (flags & kSaturate) != 0 ? saturated(x) : x <= 0 ? 0 : x;
      }
      narrow_to_halves(out, halves + first, 8, (flags & kIsBfloat) != 0);
    }
    if (active != kAllLanes) blend32(result, scratch.lanes, active);
  };
}

std::pair<Handler, size_t> find_operation(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "add") return {halfwise<2>([](float a, float b, float) { return a + b; }), 2};
  if (name == "sub") return {halfwise<2>([](float a, float b, float) { return a - b; }), 2};
  if (name == "mul") return {halfwise<2>([](float a, float b, float) { return a * b; }), 2};
  if (name == "fma") {
    return {halfwise<3>([](float a, float b, float c) { return fma_to_odd(a, b, c); }), 3};
  }
  if (name == "min") return {halfwise<2>([](float a, float b, float) { return minimum(a, b); }), 2};
  if (name == "max") return {halfwise<2>([](float a, float b, float) { return maximum(a, b); }), 2};
  if (name == "neg") return {lanewise([](uint32_t a) { return a ^ 0x80008000; }), 1};
  if (name == "abs") return {lanewise([](uint32_t a) { return a & 0x7FFF7FFF; }), 1};
  if (name == "ex2" && decoder.take("approx")) {
    return {halfwise<1>([](float a, float, float) { return std::exp2(a); }), 1};
  }
  if (name == "tanh" && decoder.take("approx")) {
    return {halfwise<1>([](float a, float, float) { return std::tanh(a); }), 1};
  }
  return {};
}

}  // namespace

uint16_t round_to_half(double value, Type::Kind kind, Rounding rounding) {
  const int fraction_bits = kind == Type::kHalf ? 10 : 7;
  const int least_exponent = kind == Type::kHalf ? -14 : -126;
  const int infinity = 0x7FFF >> fraction_bits << fraction_bits;
  if (std::isnan(value)) return 0x7FFF;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = value == 0 ? least_exponent : std::max(std::ilogb(value), least_exponent);
  const double units = std::ldexp(std::fabs(value), fraction_bits - exponent);
  const bool away = rounding == (sign != 0 ? kDown : kUp);
  const double rounded = rounding == kNearest ? std::nearbyint(units)
                         : away               ? std::ceil(units)
                                              : std::floor(units);
  // The leading one of a normal number carries into the exponent field.
  const int bits = ((exponent - least_exponent) << fraction_bits) + static_cast<int>(rounded);
  return sign | std::min(bits, rounding == kNearest || away ? infinity : infinity - 1);
}

Reg widen_half(Decoder& decoder, Reg halves, Type::Kind kind, bool high) {
  const Handler handler = [](Warp& warp, const Instruction& instruction, LaneMask active) {
    const uint32_t* pairs = warp.operand(instruction, 1);
    const uint32_t shift = instruction.mode & 16;
    uint16_t chosen[kWarpSize];
    for (int lane = 0; lane < kWarpSize; ++lane) chosen[lane] = pairs[lane] >> shift;
    alignas(32) float wide[kWarpSize];
    widen_halves(chosen, wide, kWarpSize, (instruction.mode & kIsBfloat) != 0);
    write_lanes(warp.operand<float>(instruction, 0), active, [&](int lane) { return wide[lane]; });
  };
  return decoder.compute(handler, kF32, {halves},
                         (high ? 16 : 0) | (kind == Type::kBfloat ? 1 : 0));
}

bool decode_half(Decoder& decoder) {
  if (const auto type = decoder.last_type(); !type || !type->is_half()) return false;
  const Type type = decoder.take_type();
  forbid_fusing(decoder, decoder.take("rn") ? kNearest : kUnspecified);
  uint32_t flags = 0;
  if (type.kind == Type::kBfloat) flags |= kIsBfloat;
  if (decoder.take("sat")) flags |= kSaturate;
  if (decoder.take("relu")) flags |= kRelu;
  const auto [handler, num_sources] = find_operation(decoder);
  decoder.emit_simple(handler, type, type, num_sources, flags);
  return true;
}

}  // namespace graft::sim
