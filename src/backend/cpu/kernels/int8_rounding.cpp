#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// 8 times the mean magnitude is 6.4 standard deviations, which Gaussian values all but never reach.
constexpr float kOutlierFactor = 8.0F;
constexpr float kNegligible = 1e-30F;

// As integers, the magnitudes of NaN and infinity are larger than any other.
GRAFT_INLINE I32 magnitudes_at(const float* x) { return load<I32>(x) & 0x7FFFFFFF; }

GRAFT_INLINE float largest_magnitude(const float* x, int count) {
  I32 largest{};
  for (int i = 0; i < count; i += kLanes) largest = larger(largest, magnitudes_at(x + i));
  return as<float>(fold<std::int32_t>(largest, kLarger));
}

// Four sums take turns, since one would wait for each of its additions.
float mean_magnitude(const float* x, int count) {
  RowSum sums[4];
  for (int first = 0; first < count; first += 4 * kMinBlockSize) {
    GRAFT_UNROLL
    for (int i = 0; i < 4 * kMinBlockSize; i += kLanes) {
      if (first + i < count) sums[i / kMinBlockSize].add(as<F32>(magnitudes_at(x + first + i)));
    }
  }
  const float total = (sums[0].total() + sums[1].total()) + (sums[2].total() + sums[3].total());
  return total / static_cast<float>(count);
}

// Sets bit i if the magnitude of x[i] exceeds `threshold`. `count` is at most 64.
GRAFT_INLINE std::uint64_t find_outliers(const float* x, int count, float threshold) {
  std::uint64_t found = 0;
  for (int i = 0; i < count; i += kLanes) {
    found |= std::uint64_t{lanes_above(as<F32>(magnitudes_at(x + i)), splat(threshold))} << i;
  }
  return found;
}

// Lists in the slab the values of `x` whose magnitude exceeds `threshold`, and writes the others to
// `rest`, with zeros in their place. The threshold is doubled until at most kMaxOutliers exceed it.
GRAFT_INLINE void set_outliers_aside(const float* x, int count, float threshold, Int8Slab& slab,
                                     float* rest) {
  static_assert(kSlabCols == 128);
  std::uint64_t halves[2];
  for (;; threshold *= 2) {
    halves[0] = find_outliers(x, smaller(64, count), threshold);
    halves[1] = count > 64 ? find_outliers(x + 64, count - 64, threshold) : 0;
    slab.num_outliers = __builtin_popcountll(halves[0]) + __builtin_popcountll(halves[1]);
    if (slab.num_outliers <= kMaxOutliers) break;
  }
  for (int i = 0; i < count; i += kLanes) {
    store(rest + i, as<F32>(magnitudes_at(x + i)) > threshold ? F32{} : load<F32>(x + i));
  }
  for (int i = 0, found = slab.num_outliers; i < found; ++i) {
    const bool is_low = halves[0] != 0;
    const std::uint64_t half = is_low ? halves[0] : halves[1];
    const int col = __builtin_ctzll(half) + (is_low ? 0 : 64);
    halves[1] = is_low ? halves[1] : half & (half - 1);
    halves[0] &= halves[0] - 1;
    slab.outlier_cols[i] = static_cast<std::uint8_t>(col);
    slab.outlier_values[i] = x[col];
  }
}

GRAFT_INLINE void round_block(const float* x, int count, float largest, std::int8_t* codes,
                              Int8Slab::Block* block) {
  const bool is_finite = largest < kInfinity;
  const float inverse = is_finite && largest > kNegligible ? 127.0F / largest : 0.0F;
  std::uint32_t total = 0;
  for (int run = 0; run < count; run += kRunCols) {
    U32 sums{};
    for (int i = run; i < smaller(count, run + kRunCols); i += kLanes) {
      const F32 biased = load<F32>(x + i) * inverse + kRoundingBias;
      const U32 rounded = as<U32>(biased) - as<std::uint32_t>(kRoundingBias);
      store(codes + i, to_u8(rounded));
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

// Rounds up to kBatchSlabs. Each stage is a long dependency chain, so it runs for all of them
// before the next starts, which lets the CPU overlap the chains.
constexpr int kBatchSlabs = 4;
GRAFT_INLINE void round_slabs(const float* x, int num_slabs, int cols, int block_size,
                              float threshold, Int8Slab* out, std::ptrdiff_t slab_stride) {
  float rest[kBatchSlabs][kSlabCols];
  float largest[kBatchSlabs][kSlabCols / kMinBlockSize];
  const auto for_each_block = [&](int slab, const auto& work) GRAFT_LAMBDA {
    for (int col = 0, block = 0; col < cols; col += block_size, ++block)
      work(rest[slab] + col, smaller(block_size, cols - col), col, block);
  };
  for (int slab = 0; slab < num_slabs; ++slab) {
    set_outliers_aside(x + slab * kSlabCols, cols, threshold, out[slab * slab_stride], rest[slab]);
    for_each_block(slab, [&](const float* values, int count, int /*col*/, int block) GRAFT_LAMBDA {
      largest[slab][block] = largest_magnitude(values, count);
    });
  }
  for (int slab = 0; slab < num_slabs; ++slab, out += slab_stride) {
    for_each_block(slab, [&](const float* values, int count, int col, int block) GRAFT_LAMBDA {
      round_block(values, count, largest[slab][block], out->codes + col, out->blocks + block);
    });
  }
}

}  // namespace

void round_to_int8(const float* x, int count, int block_size, Int8Slab* out,
                   std::ptrdiff_t slab_stride) {
  const float threshold = larger(kOutlierFactor * mean_magnitude(x, count), kNegligible);
  while (count > 0) {
    const int num_slabs = larger(1, smaller(kBatchSlabs, count / kSlabCols));
    // With constant sizes, the commonest case is unrolled.
    if (count >= kSlabCols && block_size == kSlabCols) {
      round_slabs(x, num_slabs, kSlabCols, kSlabCols, threshold, out, slab_stride);
    } else {
      round_slabs(x, num_slabs, smaller(kSlabCols, count), block_size, threshold, out, slab_stride);
    }
    count -= num_slabs * kSlabCols;
    x += num_slabs * kSlabCols;
    out += num_slabs * slab_stride;
  }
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
      store(codes, to_u8(as<U32>(rounded)));
    }
  }
}

}  // namespace graft::cpu::GRAFT_ISA
