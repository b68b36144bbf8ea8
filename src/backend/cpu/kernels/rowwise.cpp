#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// 8 times the mean magnitude is 6.4 standard deviations, which Gaussian values all but never reach.
constexpr float kOutlierFactor = 8.0F;
constexpr float kNegligible = 1e-30F;

// As integers, the magnitudes of NaN and infinity are larger than any other.
float largest_magnitude(const float* x, int count) {
  I32 largest{};
  for (int i = 0; i < count; i += kLanes) largest = larger(largest, load<I32>(x + i) & 0x7FFFFFFF);
  return as<float>(fold<std::int32_t>(largest, kLarger));
}

float mean_magnitude(const float* x, int count) {
  RowSum sum;
  for (int i = 0; i < count; i += kLanes) sum.add(as<F32>(load<I32>(x + i) & 0x7FFFFFFF));
  return sum.total() / static_cast<float>(count);
}

// Moves the values of `x` whose magnitude exceeds `threshold` to the slab's outlier list, leaving
// zeros. The threshold is doubled until at most kMaxOutliers exceed it.
void set_outliers_aside(float* x, int count, float threshold, Int8Slab& slab) {
  std::uint8_t cols[kSlabCols];
  int found = 0;
  do {
    found = 0;
    for (int first = 0; first < count; first += kMinBlockSize) {
      if (largest_magnitude(x + first, kMinBlockSize) <= threshold) continue;
      for (int col = first; col < first + kMinBlockSize; ++col) {
        cols[found] = static_cast<std::uint8_t>(col);
        found += static_cast<int>(__builtin_fabsf(x[col]) > threshold);
      }
    }
    threshold *= 2;
  } while (found > kMaxOutliers);
  slab.num_outliers = found;
  for (int i = 0; i < found; ++i) {
    slab.outlier_cols[i] = cols[i];
    slab.outlier_values[i] = x[cols[i]];
    x[cols[i]] = 0.0F;
  }
}

void round_block(const float* x, int count, std::int8_t* codes, Int8Slab::Block* block) {
  const float largest = largest_magnitude(x, count);
  const bool is_finite = largest < kInfinity;
  const float inverse = is_finite && largest > kNegligible ? 127.0F / largest : 0.0F;
  std::uint32_t total = 0;
  for (int run = 0; run < count; run += kRunCols) {
    U32 sums{};
    for (int i = run; i < smaller(count, run + kRunCols); i += kLanes) {
      const F32 biased = load<F32>(x + i) * inverse + kRoundingBias;
      const U32 rounded = as<U32>(biased) - as<std::uint32_t>(kRoundingBias);
      store(codes + i, __builtin_convertvector(__builtin_convertvector(rounded, LaneU16), LaneU8));
      sums += rounded;
    }
    const auto four = fold_to_four<std::uint32_t>(sums, kAdd);
    const std::uint32_t low = four[0] + four[1];
    const std::uint32_t high = four[2] + four[3];
    block[run / kRunCols].centering = ((0U - 8 * low) & 0xFFFF) | ((0U - 8 * high) << 16);
    total += low + high;
  }
  block->scale = is_finite ? largest / 127.0F : __builtin_nanf("");
  block->negated_sum = -static_cast<float>(static_cast<std::int32_t>(total));
}

}  // namespace

void round_to_int8(const float* x, int count, int block_size, Int8Slab* out,
                   std::ptrdiff_t slab_stride) {
  const float threshold = larger(kOutlierFactor * mean_magnitude(x, count), kNegligible);
  for (int first = 0; first < count; first += kSlabCols, out += slab_stride) {
    const int cols = smaller(kSlabCols, count - first);
    const float* values = x + first;
    float without_outliers[kSlabCols];
    out->num_outliers = 0;
    if (largest_magnitude(values, cols) > threshold) {
      std::memcpy(without_outliers, values, cols * sizeof(float));
      set_outliers_aside(without_outliers, cols, threshold, *out);
      values = without_outliers;
    }
    for (int col = 0, block = 0; col < cols; col += block_size, ++block) {
      round_block(values + col, smaller(block_size, cols - col), out->codes + col,
                  out->blocks + block);
    }
  }
}

void round_to_bf16(const float* x, int count, std::uint16_t* out) {
  for_each_piece(count, [&](Piece piece) {
    const U32 bits = as<U32>(piece.read(x));
    const U32 rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const U32 kept = (bits & 0x7FFFFFFF) > 0x7F800000 ? splat_word(0x7FC0) : rounded;
    piece.write(out, __builtin_convertvector(kept, LaneU16));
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

void round_weights(const float* values, int num_groups, std::uint8_t* codes,
                   std::uint16_t* scales) {
  // Two passes, so that each group's two dependent divisions do not stall the loop.
  const float* x = values;
  for (int group = 0; group < num_groups; ++group, x += kMaxBlockSize) {
    const float exact = larger(largest_magnitude(x, kMaxBlockSize) / 127, 1e-30F);
    scales[group] = static_cast<std::uint16_t>((as<std::uint32_t>(exact) + 0xFFFF) >> 16);
  }
  for (int group = 0; group < num_groups; ++group) {
    const float inverse = 1.0F / as<float>(std::uint32_t{scales[group]} << 16);
    for (int i = 0; i < kMaxBlockSize; i += kLanes, values += kLanes, codes += kLanes) {
      const I32 rounded = __builtin_convertvector(load<F32>(values) * inverse + 128.5F, I32);
      store(codes, __builtin_convertvector(__builtin_convertvector(rounded, LaneU16), LaneU8));
    }
  }
}

}  // namespace graft::cpu::GRAFT_ISA
