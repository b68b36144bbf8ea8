#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"

namespace graft::cpu::GRAFT_ISA {

void round_to_bf16(const float* x, int count, std::uint16_t* out) {
  for_each_piece(count, [&](Piece piece) {
    const U32 bits = as<U32>(piece.read(x));
    const U32 rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const U32 kept = (bits & 0x7FFFFFFF) > 0x7F800000 ? splat_word(0x7FC0) : rounded;
    piece.write(out, to_u16(kept));
  });
}

void round_to_f16(const float* x, int count, std::uint16_t* out) {
  for_each_piece(count, [&](Piece piece) { piece.write(out, to_f16(piece.read(x))); });
}

void widen_f16(const std::byte* halves, int count, float* out) {
  for_each_piece(count, [&](Piece piece) {
    LaneU16 values{};
    std::memcpy(&values, halves + piece.offset * 2, piece.count * sizeof(std::uint16_t));
    piece.write(out, from_f16(values));
  });
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  RowSum squares;
  for_each_piece(count, [&](Piece piece) {
    const F32 values = piece.read(x);
    squares.add(values * values);
  });
  const float mean_square = squares.total() / static_cast<float>(count);
  const float factor = 1.0F / __builtin_sqrtf(mean_square + eps);
  for_each_piece(
      count, [&](Piece piece) { piece.write(out, piece.read(weight) * (piece.read(x) * factor)); });
}

void layer_norm(const LayerNormTask& task) {
  const float* x = task.x;
  const float* residual = task.residual;
  const float* weight = task.weight;
  const float* bias = task.bias;
  const int count = task.count;
  float* out = task.out;
  RowSum sum;
  for_each_piece(count, [&](Piece piece) {
    const F32 values = residual == nullptr ? piece.read(x) : piece.read(x) + piece.read(residual);
    piece.write(out, values);
    sum.add(values);
  });
  const float mean = sum.total() / static_cast<float>(count);
  RowSum squares;
  for_each_piece(count, [&](Piece piece) {
    const F32 centered = piece.read(out, mean) - mean;
    squares.add(centered * centered);
  });
  const float variance = squares.total() / static_cast<float>(count);
  const float factor = 1.0F / __builtin_sqrtf(variance + task.eps);
  for_each_piece(count, [&](Piece piece) {
    const F32 values = piece.read(weight) * ((piece.read(out) - mean) * factor);
    piece.write(out, bias == nullptr ? values : values + piece.read(bias));
  });
}

float max_or_nan(const float* x, int count) {
  F32 best = splat(-kInfinity);
  I32 magnitudes{};
  for_each_piece(count, [&](Piece piece) {
    const F32 values = piece.read(x, -kInfinity);
    best = larger(best, values);
    magnitudes = larger(magnitudes, as<I32>(values) & 0x7FFFFFFF);
  });
  const bool has_nan = fold<std::int32_t>(magnitudes, kLarger) > 0x7F800000;
  // Which of two zeros wins depends on their lanes, and adding 0 makes either positive.
  return has_nan ? __builtin_nanf("") : fold<float>(best, kLarger) + 0.0F;
}

double exp_sum(const float* x, int count, float shift, float factor, float* out) {
  // Sum short runs in float32 and the runs in double, so that small terms are not rounded away.
  constexpr int kRun = 256;
  double total = 0.0;
  for (int first = 0; first < count; first += kRun) {
    RowSum sum;
    for_each_piece(smaller(kRun, count - first), [&](Piece piece) {
      const F32 values = exp2((piece.read(x + first, -kInfinity) - shift) * factor * kLog2E);
      piece.write(out + first, values);
      sum.add(values);
    });
    total += sum.total();
  }
  return total;
}

}  // namespace graft::cpu::GRAFT_ISA
