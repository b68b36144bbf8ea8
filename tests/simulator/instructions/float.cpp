// Arithmetic in float32 and float64. The approximate instructions give the host's accurate results,
// which lie within the cards' error bounds but are not their bits.
#include <cfenv>
#include <limits>

#include "instructions/families.h"
#include "instructions/floats.h"
#include "instructions/lanewise.h"
#include "settings.h"

namespace graft::sim {
namespace {

Handler flush_handler() {
  return lanewise([](uint32_t a) { return (a & 0x7F800000) == 0 ? a & 0x80000000 : a; });
}

// Runs the handler that `offset` holds in the rounding mode that `mode` holds.
void run_rounded(Warp& warp, const Instruction& instruction, LaneMask active) {
  constexpr int kHostModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(kHostModes[instruction.mode]);
  reinterpret_cast<Handler>(instruction.offset)(warp, instruction, active);
  std::fesetround(FE_TONEAREST);
}

// 2^x to within an ulp, in a form that vectorizes: softmax and expf spend their time here.
[[gnu::always_inline]] inline float power_of_two(float x) {
  const float above = x > -160.0F ? x : -160.0F;
  const float clamped = above < 130.0F ? above : 130.0F;
  const float whole = std::nearbyint(clamped);
  const float t = (clamped - whole) * 0.693147180559945F;
  float series = 1.0F / 5040;
  series = std::fma(series, t, 1.0F / 720);
  series = std::fma(series, t, 1.0F / 120);
  series = std::fma(series, t, 1.0F / 24);
  series = std::fma(series, t, 1.0F / 6);
  series = std::fma(series, t, 0.5F);
  series = std::fma(series, t, 1.0F);
  series = std::fma(series, t, 1.0F);
  // Two factors reach subnormals and infinity, which one exponent field could not.
  const int exponent = static_cast<int>(whole);
  const auto factor = [](int e) { return std::bit_cast<float>((e + 127) << 23); };
  const float result = series * factor(exponent >> 1) * factor(exponent - (exponent >> 1));
  return std::isnan(x) ? canonical(x) : result;
}

// div.approx multiplies by a reciprocal, which is zero for a divisor beyond 2^126.
float divide_approximately(float a, float b) {
  return canonical(std::fabs(b) > 0x1p126F ? a * std::copysign(0.0F, b) : a / b);
}

struct Operation {
  Handler handler;
  size_t num_sources;
};

// The operations that take a rounding modifier.
template <typename T>
Operation rounded_operation(std::string_view name) {
  if (name == "add") return {lanewise([](T a, T b) { return canonical(a + b); }), 2};
  if (name == "sub") return {lanewise([](T a, T b) { return canonical(a - b); }), 2};
  if (name == "mul") return {lanewise([](T a, T b) { return canonical(a * b); }), 2};
  if (name == "div") return {lanewise([](T a, T b) { return canonical(a / b); }), 2};
  if (name == "rcp") return {lanewise([](T a) { return canonical(1 / a); }), 1};
  if (name == "sqrt") return {lanewise([](T a) { return canonical(std::sqrt(a)); }), 1};
  if (name == "fma" || name == "mad") {
    return {lanewise([](T a, T b, T c) { return canonical(std::fma(a, b, c)); }), 3};
  }
  return {};
}

template <typename T>
Operation approximate_operation(std::string_view name) {
  if (name == "rcp" || name == "sqrt") return rounded_operation<T>(name);
  if (name == "rsqrt") {
    return {lanewise([](T a) { return canonical(static_cast<T>(1 / std::sqrt(double{a}))); }), 1};
  }
  if constexpr (std::is_same_v<T, float>) {
    if (name == "div") return {lanewise([](T a, T b) { return divide_approximately(a, b); }), 2};
    if (name == "ex2") return {lanewise([](T a) { return power_of_two(a); }), 1};
    if (name == "lg2") return {lanewise([](T a) { return canonical(std::log2(a)); }), 1};
    if (name == "sin") return {lanewise([](T a) { return canonical(std::sin(a)); }), 1};
    if (name == "cos") return {lanewise([](T a) { return canonical(std::cos(a)); }), 1};
    if (name == "tanh") return {lanewise([](T a) { return canonical(std::tanh(a)); }), 1};
  }
  return {};
}

template <typename T>
Operation exact_operation(Decoder& decoder) {
  constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
  const std::string_view name = decoder.name();
  if (name == "neg") return {lanewise([](T a) { return -a; }), 1};
  if (name == "abs") return {lanewise([](T a) { return std::fabs(a); }), 1};
  if (name == "copysign") return {lanewise([](T sign, T a) { return std::copysign(a, sign); }), 2};
  if (name == "min" && decoder.take("NaN")) {
    return {lanewise([](T a, T b) {
              return canonical(std::isnan(a) || std::isnan(b) ? kNan : minimum(a, b));
            }),
            2};
  }
  if (name == "max" && decoder.take("NaN")) {
    return {lanewise([](T a, T b) {
              return canonical(std::isnan(a) || std::isnan(b) ? kNan : maximum(a, b));
            }),
            2};
  }
  if (name == "min") return {lanewise([](T a, T b) { return canonical(minimum(a, b)); }), 2};
  if (name == "max") return {lanewise([](T a, T b) { return canonical(maximum(a, b)); }), 2};
  return {};
}

template <typename T>
void decode_arithmetic(Decoder& decoder, Type type) {
  const std::string_view name = decoder.name();
  const Rounding rounding = take_rounding(decoder);
  const bool flush = decoder.take("ftz") && type == kF32;
  forbid_fusing(decoder, rounding);
  Operation operation = exact_operation<T>(decoder);
  if (operation.handler == nullptr) {
    if (name == "div") decoder.take("full");
    operation =
        decoder.take("approx") ? approximate_operation<T>(name) : rounded_operation<T>(name);
  }
  if (operation.handler == nullptr) reject("unknown instruction");
  std::vector<Reg> sources;
  for (size_t index = 1; index <= operation.num_sources; ++index) {
    sources.push_back(float_source(decoder, index, type, flush));
  }
  emit_float(decoder, operation.handler, type, sources, rounding, flush,
             type == kF32 && decoder.take("sat"));
}

}  // namespace

Rounding take_rounding(Decoder& decoder) {
  return static_cast<Rounding>(decoder.take_one_of({"rn", "rz", "rm", "rp"}));
}

void forbid_fusing(const Decoder& decoder, Rounding rounding) {
  const std::string_view name = decoder.name();
  if ((name == "mul" || name == "add" || name == "sub") && rounding == kUnspecified &&
      !settings().foreign_kernels) {
    reject(
        "without .rn, ptxas may fuse it into an FMA. Build with -fmad=false, and for halves use "
        "__hmul2_rn, __hadd2_rn, __hsub2_rn or __hfma2");
  }
}

Reg float_source(Decoder& decoder, size_t index, Type type, bool flush) {
  const Reg value = decoder.source(index, type);
  return flush && type == kF32 ? decoder.compute(flush_handler(), kF32, {value}) : value;
}

void emit_float(Decoder& decoder, Handler handler, Type type, const std::vector<Reg>& sources,
                Rounding rounding, bool flush, bool saturate) {
  const Reg result = decoder.destination(0, type);
  if (rounding > kNearest && handler != nullptr) {
    decoder.emit(run_rounded, {result}, sources, rounding).offset =
        reinterpret_cast<int64_t>(handler);
  } else {
    decoder.emit(handler, {result}, sources);
  }
  if (flush && type == kF32) decoder.emit(flush_handler(), {result}, {result});
  if (saturate) decoder.emit(lanewise([](float a) { return saturated(a); }), {result}, {result});
}

bool decode_float(Decoder& decoder) {
  if (decoder.last_type() == kF32) {
    decode_arithmetic<float>(decoder, decoder.take_type());
  } else if (decoder.last_type() == kF64) {
    decode_arithmetic<double>(decoder, decoder.take_type());
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
