#pragma once

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/fragments.h"

// Dequantizes packed weights into FP16 tensor-core fragments. fragments.h describes the layout.

namespace graft::cuda {

using Fragment = Half2[4];

GRAFT_DEVICE Half2 subtract_halves(Half2 a, Half2 b) {
  Half2 out;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

GRAFT_DEVICE Half2 multiply_halves(Half2 a, Half2 b) {
  Half2 out;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

// out[0] = (low, low) and out[1] = (high, high). ptxas folds these moves into the instructions that
// read `out`.
GRAFT_DEVICE void repeat_halves(Half2 pair, Half2 (&out)[2]) {
  std::uint16_t low;
  std::uint16_t high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(out[0]) : "h"(low));
  asm("mov.b32 %0, {%1, %1};" : "=r"(out[1]) : "h"(high));
}

// (word & mask) | bits as one lop3, which the compiler does not emit when both are constants.
GRAFT_DEVICE std::uint32_t mask_and_set(std::uint32_t word, std::uint32_t mask,
                                        std::uint32_t bits) {
  std::uint32_t out;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(out) : "r"(word), "r"(mask), "r"(bits));
  return out;
}

// prmt: nibble i of the selector's low 16 bits selects byte i of the result from the 8 bytes of
// `low` and `high`. If the nibble's top bit is set, the selected byte's sign fills all eight bits.
GRAFT_DEVICE std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high,
                                      std::uint32_t selector) {
  std::uint32_t out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
  return out;
}

inline constexpr Half2 kLowCodeBits = 0x64006400;     // kLowCodeOffset, as two FP16 values
inline constexpr Half2 kHighNibbleBits = 0x54005400;  // kHighNibbleOffset, likewise

// Each *Codes type unpacks a lane's words for one mma step into an FP16 fragment. Decoder then
// applies the zero points and scales.

struct Int4Codes {
  static constexpr Encoding kEncoding = Encoding::kInt4;

  GRAFT_DEVICE void unpack(const std::uint32_t* words, Fragment& out) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const std::uint32_t word = words[0] >> (4 * i);
      out[i] = mask_and_set(word, 0x000F000F, kLowCodeBits);
      out[i + 1] = mask_and_set(word, 0x00F000F0, kHighNibbleBits);
    }
  }
};

struct Int8Codes {
  static constexpr Encoding kEncoding = Encoding::kInt8;

  GRAFT_DEVICE void unpack(const std::uint32_t* words, Fragment& out) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out[i] = pick_bytes(words[i / 2], kLowCodeBits, i % 2 == 0 ? 0x5150 : 0x5352);
    }
  }
};

struct Fp8Codes {
  static constexpr Encoding kEncoding = Encoding::kFp8;

  GRAFT_DEVICE void unpack(const std::uint32_t* words, Fragment& out) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // prmt sign-extends each code to 16 bits. After the shift, the mask keeps the sign in bit 15.
      out[i] = pick_bytes(words[i / 2], 0, i % 2 == 0 ? 0x9180 : 0xB3A2) << 7 & 0xBF80BF80;
    }
  }
};

class CodebookCodes {
 public:
  static constexpr Encoding kEncoding = Encoding::kCodebook;

  GRAFT_DEVICE explicit CodebookCodes(const void* table)
      : low_bytes_(__ldg(static_cast<const uint4*>(table))),
        high_bytes_(__ldg(static_cast<const uint4*>(table) + 1)) {}

  GRAFT_DEVICE void unpack(const std::uint32_t* words, Fragment& out) const {
    // One prmt can index only 8 entries. So the low 3 bits of a code index both halves of the
    // table, and its top bit selects between the two results.
    const std::uint32_t entries = words[0] & 0x77777777;
    const std::uint32_t sides = mask_and_set(words[0] >> 1, 0x44444444, 0x32103210);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const auto look_up = [&](const uint4& bytes) {
        return pick_bytes(pick_bytes(bytes.x, bytes.y, entries >> (8 * i)),
                          pick_bytes(bytes.z, bytes.w, entries >> (8 * i)), sides >> (8 * i));
      };
      const std::uint32_t low = look_up(low_bytes_);
      const std::uint32_t high = look_up(high_bytes_);
      out[i] = pick_bytes(low, high, 0x5140);
      out[i + 1] = pick_bytes(low, high, 0x7362);
    }
  }

 private:
  uint4 low_bytes_;
  uint4 high_bytes_;
};

struct DenseCodes {
  static constexpr Encoding kEncoding = Encoding::kScaledF16;

  GRAFT_DEVICE void unpack(const std::uint32_t* words, Fragment& out) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = words[i];
  }
};

// Dequantizes one chunk of a row tile from shared memory, half of its columns per call.
template <class Codes, bool kIsOneSlot = false>
class Decoder {
 public:
  static constexpr Encoding kEncoding = Codes::kEncoding;
  static constexpr int kCols = chunk_cols(kEncoding);
  static constexpr int kSteps = kCols / kStep / 2;  // of one half
  static constexpr int kLeastSlotShift = kIsOneSlot ? kWholeChunkShift : 0;

  GRAFT_DEVICE Decoder(const Codes& codes, int slot_shift)
      : codes_(codes), slot_shift_(kIsOneSlot ? kWholeChunkShift : slot_shift) {}

  [[nodiscard]] GRAFT_DEVICE int chunk_bytes() const {
    return cuda::chunk_bytes(kEncoding, slot_shift_);
  }

  GRAFT_DEVICE void decode(const std::byte* chunk, int half, Fragment (&out)[kSteps]) const {
    constexpr int kStepWords = bits_of(kEncoding) / 4;
    constexpr int kLoads = kSteps * kStepWords / 4;
    const unsigned lane = threadIdx.x % kWarpSize;
    std::uint32_t words[4 * kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(chunk)[(half * kLoads + i) * 32 + lane];
      words[4 * i] = four.x, words[4 * i + 1] = four.y;
      words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
    }
    Slot slot;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      codes_.unpack(words + step * kStepWords, out[step]);
      if constexpr (slot_bytes(kEncoding) > 0) {
        if (step == 0 || !kIsOneSlot)
          slot = load_slot(chunk, (half * kSteps + step) >> slot_shift_);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Half2& pair = out[step][i];
          if constexpr (has_zeros(kEncoding)) pair = subtract_halves(pair, slot.zeros[i % 2]);
          pair = multiply_halves(pair, slot.scales[i % 2]);
        }
      }
    }
  }

 private:
  // The scales and zero points of the lane's two rows.
  struct Slot {
    Half2 scales[2];
    Half2 zeros[2];
  };

  GRAFT_DEVICE static Slot load_slot(const std::byte* chunk, int index) {
    const std::byte* entries = chunk + chunk_code_bytes(kEncoding) + index * slot_bytes(kEncoding);
    const unsigned g = threadIdx.x % kWarpSize / 4;
    Slot slot{};
    if constexpr (has_zeros(kEncoding)) {
      const uint2 both = reinterpret_cast<const uint2*>(entries)[g];
      repeat_halves(both.x, slot.scales);
      repeat_halves(both.y, slot.zeros);
    } else {
      repeat_halves(reinterpret_cast<const Half2*>(entries)[g], slot.scales);
    }
    return slot;
  }

  Codes codes_;
  int slot_shift_;
};

}  // namespace graft::cuda
