#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// numerator * sigmoid(x)
GRAFT_INLINE F32 times_sigmoid(F32 numerator, F32 x) {
  // Cap the exponent: beyond 2^80 the result is effectively zero, and could become subnormal.
  const F32 exponent = smaller(x * -kLog2E, splat(80.0F));
  return numerator / (1.0F + exp2(exponent));
}

// The normal distribution function, to 2e-7: formula 7.1.26 of Abramowitz and Stegun.
GRAFT_INLINE F32 normal_cdf(F32 x) {
  const F32 z = as<F32>(as<I32>(x) & 0x7FFFFFFF) * 0.70710678F;
  const F32 t = 1.0F / multiply_add(z, splat(0.3275911F), splat(1.0F));
  F32 series = splat(1.061405429F);
  series = multiply_add(series, t, splat(-1.453152027F));
  series = multiply_add(series, t, splat(1.421413741F));
  series = multiply_add(series, t, splat(-0.284496736F));
  series = multiply_add(series, t, splat(0.254829592F));
  const F32 tail = 0.5F * t * series * exp2(z * z * -kLog2E);
  return x < 0.0F ? tail : 1.0F - tail;
}

template <class Function>
void apply(const EpilogueTask task, const Function& function) {
  for (std::ptrdiff_t token = 0; token < task.num_tokens; ++token) {
    for_each_piece(task.count, [&](Piece piece) GRAFT_LAMBDA {
      F32 values = piece.read(task.sums + token * task.stride);
      if (task.gain != nullptr) values *= piece.read(task.gain);
      if (task.bias != nullptr) values += piece.read(task.bias);
      values = function(values);
      if (task.multipliers != nullptr) values *= piece.read(task.multipliers + token * task.stride);
      piece.write(task.out + token * task.out_stride, values);
    });
  }
}

}  // namespace

void activate(Activation activation, float* x, const float* multiplier, int count) {
  run_epilogue({.sums = x,
                .multipliers = multiplier,
                .num_tokens = 1,
                .count = count,
                .activation = activation,
                .out = x});
}

void run_epilogue(const EpilogueTask& task) {
  const auto with = [&](const auto& function) { apply(task, function); };
  switch (task.activation) {
    case Activation::kSilu:
      return with([](F32 v) { return times_sigmoid(v, v); });
    case Activation::kGelu:
      return with([](F32 v) { return v * normal_cdf(v); });
    case Activation::kGeluTanh:
      // (1 + tanh u) / 2 is sigmoid(2u).
      return with(
          [](F32 v) { return times_sigmoid(v, 1.59576912F * (v + 0.044715F * v * v * v)); });
    case Activation::kSigmoid:
      return with([](F32 v) { return times_sigmoid(splat(1.0F), v); });
    case Activation::kTanh:
      return with([](F32 v) { return times_sigmoid(splat(2.0F), v + v) - 1.0F; });
    case Activation::kQuickGelu:
      return with([](F32 v) { return times_sigmoid(v, 1.702F * v); });
    case Activation::kReluSquared:
      return with([](F32 v) { return v < 0.0F ? splat(0.0F) : v * v; });
    case Activation::kIdentity:
      return with([](F32 v) { return v; });
  }
}

}  // namespace graft::cpu::GRAFT_ISA
