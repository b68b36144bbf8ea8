#pragma once

#include "backend/cuda/kernels/decoders.cuh"

// Dequantizes GGUF blocks into FP16 tensor-core fragments. blocks.h describes the layout.
//
// A weight is (code - center) * scale + offset, in one FMA. Scale and offset are each rounded to
// FP16 if they are products. An integer multiple of an FP16 value is exact where it is subnormal,
// so small scales lose no more than large ones.

namespace graft::cuda {

GRAFT_DEVICE Half2 fma_halves(Half2 a, Half2 b, Half2 c) {
  Half2 out;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}

// ptxas folds this into the instruction that reads the result.
GRAFT_DEVICE Half2 negate_halves(Half2 a) {
  Half2 out;
  asm("neg.f16x2 %0, %1;" : "=r"(out) : "r"(a));
  return out;
}

// The mma steps in half a chunk.
inline constexpr int kHalfSteps = kChunkCols / kStep / 2;

// A lane's words of one plane, for half a chunk.
template <int kBits>
class Plane {
 public:
  GRAFT_DEVICE Plane(const std::byte* plane, int half) {
    constexpr int kLoads = (kBits + 3) / 4;
    const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      loads_[i] = reinterpret_cast<const Load*>(plane)[(half * kLoads + i) * kWarpSize + lane];
    }
  }

  // For codes in the order of the fragment.
  template <class Codes>
  GRAFT_DEVICE void unpack(const Codes& codes, Fragment (&out)[kHalfSteps]) const {
#pragma unroll
    for (int step = 0; step < kHalfSteps; ++step) {
      const int first = step * kBits / 4;
      codes.unpack(loads_[first / 4].words + first % 4, out[step]);
    }
  }

  // Puts the plane's bits into FP16 values from bit kFirstBit of the code on. The low plane starts
  // the values, at kLowCodeOffset for row g and at kHighNibbleOffset for row g + 8.
  template <int kFirstBit>
  GRAFT_DEVICE void insert(Fragment (&out)[kHalfSteps]) const {
    constexpr std::uint32_t kMask = ((1U << kBits) - 1) * 0x10001 << kFirstBit;
#pragma unroll
    for (int octet = 0; octet < 2 * kHalfSteps; ++octet) {
      const PairPlace place = place_of_pair(kBits, false, 0, octet);
      const int shift = static_cast<int>(place.shift) - kFirstBit;
      const std::uint32_t word = loads_[0].words[place.word];
      const std::uint32_t moved = shift >= 0 ? word >> shift : word << -shift;
      Half2* pairs = out[octet / 2] + octet % 2 * 2;
      pairs[0] = mask_and_set(moved, kMask, kFirstBit == 0 ? kLowCodeBits : pairs[0]);
      pairs[1] = mask_and_set(moved, kMask << 4, kFirstBit == 0 ? kHighNibbleBits : pairs[1]);
    }
  }

 private:
  struct alignas(4 * std::min(kBits, 4)) Load {
    std::uint32_t words[std::min(kBits, 4)];
  };

  Load loads_[(kBits + 3) / 4];
};

// The scales and offsets of half a chunk. Each Half2 is for a step of rows g and g + 8.
class StepFactors {
 public:
  // `center` is BlockLayout's, as two FP16 values.
  template <BlockScales kScales>
  GRAFT_DEVICE void load(const std::byte* data, int half, Half2 center) {
    const unsigned g = threadIdx.x % kWarpSize / 4;
    if constexpr (!has_multipliers(kScales)) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const unsigned index = 8 * (2 * half + group) + g;
        if constexpr (has_offsets(kScales)) {
          const uint2 both = reinterpret_cast<const uint2*>(data)[index];
          set_group(group, {both.x, both.y});
        } else {
          set_group(group, {reinterpret_cast<const Half2*>(data)[index], 0});
        }
      }
    } else {
      const uint2 entry = reinterpret_cast<const uint2*>(data)[8 * half + g];
      expand<kScales>(0, entry.x, data + kMultiplierBytes, g, center);
      expand<kScales>(1, entry.y, data + kMultiplierBytes, g, center);
    }
  }

  // `zeros` are what the unpacked codes of the two rows exceed code - center by.
  GRAFT_DEVICE void apply(const Half2 (&zeros)[2], Fragment (&codes)[kHalfSteps]) const {
#pragma unroll
    for (int step = 0; step < kHalfSteps; ++step) {
      Half2 scales[2];
      Half2 offsets[2];
      repeat_halves(steps_[step].scale, scales);
      repeat_halves(steps_[step].offset, offsets);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Half2& pair = codes[step][i];
        pair = fma_halves(subtract_halves(pair, zeros[i % 2]), scales[i % 2], offsets[i % 2]);
      }
    }
  }

 private:
  struct Factors {
    Half2 scale;
    Half2 offset;
  };

  // Bytes 2 * index and 2 * index + 1 of `word` as FP16 values, less `bias`.
  GRAFT_DEVICE static Half2 widen(std::uint32_t word, int index, int bias = 0) {
    return subtract_halves(pick_bytes(word, kLowCodeBits, index == 0 ? 0x5150 : 0x5352),
                           kLowCodeBits + bias * 0x10001);
  }

  // A group's minimum is several times its typical weight, and rounding it would cost as much more.
  // So the offset is taken at the center code, where the two products nearly cancel, and the
  // rounding error of the first is added back.
  GRAFT_DEVICE static Factors centered(const uint2& block, Half2 of_scale, Half2 of_offset,
                                       Half2 center) {
    const Half2 scale = multiply_halves(block.x, of_scale);
    const Half2 lost = fma_halves(block.x, of_scale, negate_halves(scale));
    const Half2 offset = fma_halves(block.y, of_offset, multiply_halves(scale, center));
    return {scale, fma_halves(lost, center, offset)};
  }

  GRAFT_DEVICE void set_group(int group, const Factors& factors) {
    steps_[2 * group] = steps_[2 * group + 1] = factors;
  }

  // Sets 32 columns from a word of multipliers and their blocks' factors.
  template <BlockScales kScales>
  GRAFT_DEVICE void expand(int group, std::uint32_t word, const std::byte* blocks, unsigned g,
                           Half2 center) {
    if constexpr (kScales == BlockScales::kSignedBytes) {
      const Half2 block = reinterpret_cast<const Half2*>(blocks)[g];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        steps_[2 * group + i] = {multiply_halves(block, widen(word, i, kMultiplierBias)), 0};
      }
    } else if constexpr (kScales == BlockScales::kBytePairs) {
      const uint2 block = reinterpret_cast<const uint2*>(blocks)[g];
      set_group(group, centered(block, widen(word, 0), widen(word, 1), center));
    } else {
      constexpr std::uint32_t kLow = 0x0F0F0F0F;
      const uint2 block = reinterpret_cast<const uint2*>(blocks)[g];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        steps_[2 * group + i] =
            centered(block, widen(word & kLow, i), widen(word >> 4 & kLow, i), center);
      }
    }
  }

  Factors steps_[kHalfSteps];
};

// Dequantizes one chunk of a row tile from shared memory, half of its columns per call. Types that
// share an encoding share a main loop, and differ by warp-uniform branches within it.
template <Encoding kBlockEncoding>
class BlockDecoder {
 public:
  static constexpr Encoding kEncoding = kBlockEncoding;
  static constexpr int kCols = kChunkCols;
  static constexpr int kSteps = kHalfSteps;
  static constexpr int kLeastSlotShift = 0;

  GRAFT_DEVICE explicit BlockDecoder(const WeightView& weight)
      : layout_(weight.blocks), table_(weight.table) {
    const std::uint32_t center = kEncoding == Encoding::kBlocks4   ? 8
                                 : kEncoding == Encoding::kBlocks8 ? 128
                                                                   : layout_.center;
    center_ = to_half(static_cast<float>(center)) * 0x10001;
    zeros_[0] = kLowCodeBits + center * 0x10001;
    zeros_[1] = kEncoding == Encoding::kBlocks8 ? zeros_[0] : kHighNibbleBits + center * 0x100010;
    if (kEncoding == Encoding::kOtherBlocks && layout_.has_table) zeros_[0] = zeros_[1] = 0;
  }

  [[nodiscard]] GRAFT_DEVICE int chunk_bytes() const {
    return kEncoding == Encoding::kBlocks8 ? most_chunk_bytes(kEncoding, 0) : layout_.chunk_bytes;
  }

  GRAFT_DEVICE void decode(const std::byte* chunk, int half, Fragment (&out)[kSteps]) const {
    using enum BlockScales;
    StepFactors factors;
    if constexpr (kEncoding == Encoding::kBlocks8) {
      Plane<8>(chunk, half).unpack(Int8Codes(), out);
      factors.load<kScales>(chunk + 8 * kPlaneBytesPerBit, half, center_);
    } else if constexpr (kEncoding == Encoding::kBlocks4) {
      const Plane<4> plane(chunk, half);
      load_either<kBytePairs, kScales>(factors, chunk + 4 * kPlaneBytesPerBit, half);
      plane.insert<0>(out);
    } else {
      const std::byte* scales = chunk + (layout_.low_bits + layout_.high_bits) * kPlaneBytesPerBit;
      load_either<kSignedBytes, kScales, kBytePairs, kNibblePairs, kScalesAndOffsets>(factors,
                                                                                      scales, half);
      unpack_any(chunk, half, out);
    }
    factors.apply(zeros_, out);
  }

 private:
  template <BlockScales kFirst, BlockScales... kOthers>
  GRAFT_DEVICE void load_either(StepFactors& factors, const std::byte* scales, int half) const {
    if constexpr (sizeof...(kOthers) > 0) {
      if (layout_.scales != kFirst) return load_either<kOthers...>(factors, scales, half);
    }
    factors.load<kFirst>(scales, half, center_);
  }

  GRAFT_DEVICE void unpack_any(const std::byte* chunk, int half, Fragment (&out)[kSteps]) const {
    if (layout_.low_bits == 2) {
      Plane<2>(chunk, half).insert<0>(out);
      if (layout_.high_bits == 1) Plane<1>(chunk + 2 * kPlaneBytesPerBit, half).insert<2>(out);
      return;
    }
    const Plane<4> low(chunk, half);
    // The table is loaded each time, because the widest tile cannot spare the registers to keep it.
    if (layout_.has_table) return low.unpack(CodebookCodes(table_), out);
    low.insert<0>(out);
    if (layout_.high_bits == 2) {
      Plane<2>(chunk + 4 * kPlaneBytesPerBit, half).insert<4>(out);
    } else if (layout_.high_bits == 1) {
      Plane<1>(chunk + 4 * kPlaneBytesPerBit, half).insert<4>(out);
    }
  }

  BlockLayout layout_;
  const void* table_;
  Half2 center_;
  Half2 zeros_[2];
};

}  // namespace graft::cuda
