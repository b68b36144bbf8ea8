#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// Up to kLanes consecutive values of a row.
struct Piece {
  int offset;
  int count;

  [[nodiscard]] GRAFT_INLINE F32 read(const float* row, float padding = 0.0F) const {
    F32 values = splat(padding);
    std::memcpy(&values, row + offset, count * sizeof(float));
    return values;
  }

  template <class T, class V>
  GRAFT_INLINE void write(T* row, V values) const {
    std::memcpy(row + offset, &values, count * sizeof(T));
  }
};

template <class Work>
GRAFT_INLINE void for_each_piece(int count, const Work& work) {
  int offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) work(Piece{offset, kLanes});
  if (offset < count) work(Piece{offset, count - offset});
}

Int8Slab::Block round_block(const float* x, int count, std::int8_t* codes) {
  // As integers, the magnitudes of NaN and infinity are larger than any other.
  I32 magnitudes{};
  for (int i = 0; i < count; i += kLanes) {
    magnitudes = larger(magnitudes, load<I32>(x + i) & 0x7FFFFFFF);
  }
  const auto largest = as<float>(fold<std::int32_t>(magnitudes, kLarger));
  const bool is_finite = largest < kInfinity;
  const bool is_usable = is_finite && largest > 1e-30F;
  const float inverse = is_usable ? 127.0F / largest : 0.0F;

  U32 sums{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 biased = load<F32>(x + i) * inverse + kRoundingBias;
    const U32 rounded = as<U32>(biased) - as<std::uint32_t>(kRoundingBias);
    store(codes + i, __builtin_convertvector(__builtin_convertvector(rounded, LaneU16), LaneU8));
    sums += rounded;
  }
  const auto four = fold_to_four<std::uint32_t>(sums, kAdd);
  const std::uint32_t low = four[0] + four[1];
  const std::uint32_t high = four[2] + four[3];
  return {is_finite ? largest / 127.0F : __builtin_nanf(""),
          -static_cast<float>(static_cast<std::int32_t>(low + high)),
          ((0U - 8 * low) & 0xFFFF) | ((0U - 8 * high) << 16)};
}

}  // namespace

void round_to_int8(const float* x, int count, int block_size, Int8Slab* out,
                   std::ptrdiff_t slab_stride) {
  for (int slab = 0; slab < count; slab += kSlabCols, out += slab_stride) {
    const int cols = smaller(kSlabCols, count - slab);
    for (int col = 0, block = 0; col < cols; col += block_size, ++block) {
      out->blocks[block] = round_block(x + slab + col, block_size, out->codes + col);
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

void widen_f16(const std::byte* halves, int count, float* out) {
  for_each_piece(count, [&](Piece piece) {
    LaneU16 values{};
    std::memcpy(&values, halves + piece.offset * 2, piece.count * sizeof(std::uint16_t));
    piece.write(out, from_f16(values));
  });
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  F32 squares{};
  for_each_piece(count, [&](Piece piece) {
    const F32 values = piece.read(x);
    squares += values * values;
  });
  const float mean_square = fold<float>(squares, kAdd) / static_cast<float>(count);
  const float factor = 1.0F / __builtin_sqrtf(mean_square + eps);
  for_each_piece(
      count, [&](Piece piece) { piece.write(out, piece.read(weight) * (piece.read(x) * factor)); });
}

void silu_multiply(float* gate, const float* up, int count) {
  for_each_piece(count, [&](Piece piece) {
    const F32 values = piece.read(gate);
    // Beyond this the result is as good as zero, and the quotient would be subnormal.
    const F32 exponent = smaller(values * -kLog2E, splat(80.0F));
    piece.write(gate, values / (1.0F + exp2(exponent)) * piece.read(up));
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
  return has_nan ? __builtin_nanf("") : fold<float>(best, kLarger);
}

double exp_sum(const float* x, int count, float shift, float factor, float* out) {
  // Short runs in float32 keep a long tail of small terms from being rounded away.
  constexpr int kRun = 256;
  double total = 0.0;
  for (int first = 0; first < count; first += kRun) {
    F32 sums{};
    for_each_piece(smaller(kRun, count - first), [&](Piece piece) {
      const F32 values = exp2((piece.read(x + first, -kInfinity) - shift) * factor * kLog2E);
      piece.write(out + first, values);
      sums += values;
    });
    total += fold<float>(sums, kAdd);
  }
  return total;
}

}  // namespace graft::cpu::GRAFT_ISA
