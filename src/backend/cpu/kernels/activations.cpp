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

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|), to 3e-7. The eighth root of the normal distribution's
// tail is smooth enough for a minimax polynomial on [0, 5.5], beyond which the tail is negligible.
GRAFT_INLINE F32 gelu(F32 x) {
  const F32 z = smaller(as<F32>(as<I32>(x) & 0x7FFFFFFF), splat(5.5F));
  F32 tail = splat(3.27031171e-6F);
  tail = multiply_add(tail, z, splat(-3.61024249e-5F));
  tail = multiply_add(tail, z, splat(-3.78477343e-5F));
  tail = multiply_add(tail, z, splat(1.62502192e-3F));
  tail = multiply_add(tail, z, splat(-7.85068725e-4F));
  tail = multiply_add(tail, z, splat(-3.1871967e-2F));
  tail = multiply_add(tail, z, splat(-9.14701596e-2F));
  tail = multiply_add(tail, z, splat(9.17004943e-1F));
  tail *= tail;
  tail *= tail;
  return multiply_add(-z, tail * tail, larger(x, F32{}));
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
      return with([](F32 v) { return gelu(v); });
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
    case Activation::kRelu:
      return with([](F32 v) { return v < 0.0F ? splat(0.0F) : v; });
    case Activation::kReluSquared:
      return with([](F32 v) { return v < 0.0F ? splat(0.0F) : v * v; });
    case Activation::kIdentity:
      return with([](F32 v) { return v; });
  }
}

}  // namespace graft::cpu::GRAFT_ISA
