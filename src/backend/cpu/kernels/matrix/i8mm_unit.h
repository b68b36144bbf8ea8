#pragma once

#include "backend/cpu/kernels/matrix/unit_slab.h"

namespace graft::cpu::GRAFT_ISA {

// See unit_slab.h. One usmmla multiplies two outputs by two tokens, over eight columns (an octet).
// A tile is four tokens by one panel, in 16 registers.
class MatrixUnit {
 public:
  static constexpr int kTokens = 4;

  MatrixUnit(int num_tokens, int block_size) : num_tokens_(num_tokens), block_size_(block_size) {}

  template <class Work>
  GRAFT_INLINE void multiply(const UnitSlab slab, const Work& work) const {
    Octet octets[kMaxTilePanels][kSlabCols / 8];
    for (int panel = 0; panel < kMaxTilePanels; ++panel) pair_outputs(slab, panel, octets[panel]);
    for (int done = 0; done < num_tokens_; done += kTokens) {
      // The last tile overlaps the one before it.
      const int first = smaller(done, num_tokens_ - kTokens);
      for (int panel = 0; panel < kMaxTilePanels; ++panel) {
        for (int block = 0, col = 0; col < slab.cols; ++block, col += block_size_) {
          I32 sums[kTokenPairs][kOutputPairs] = {};
          add_columns(sums, slab.x + first, octets[panel], col,
                      smaller(slab.cols, col + block_size_));
          work(block, [&](const auto& use) GRAFT_LAMBDA {
            for_each_sum<kTokens, kPanelVectors>([&](int t, int v) GRAFT_LAMBDA {
              if (first + t < done) return;
              const I32 low = sums[t / 2][2 * v];
              const I32 high = sums[t / 2][2 * v + 1];
              use(first + t, panel * kPanelVectors + v,
                  t % 2 == 0 ? vuzp1q_s32(low, high) : vuzp2q_s32(low, high));
            });
          });
        }
      }
    }
  }

 private:
  static constexpr int kTokenPairs = kTokens / 2;
  static constexpr int kOutputPairs = kPanelRows / 2;
  using Octet = U8[kOutputPairs];  // each is [2 outputs, 8 columns]

  GRAFT_INLINE static void pair_outputs(const UnitSlab& slab, int panel, Octet* out) {
    const std::byte* lines = slab.codes + panel * slab.panel_stride_bytes;
    for (int octet = 0; octet < slab.cols / 8; ++octet, lines += 2 * slab.line_stride_bytes) {
      GRAFT_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto low = load<U32>(lines + v * kVectorBytes);
        const auto high = load<U32>(lines + slab.line_stride_bytes + v * kVectorBytes);
        out[octet][2 * v] = as<U8>(vzip1q_u32(low, high));
        out[octet][2 * v + 1] = as<U8>(vzip2q_u32(low, high));
      }
    }
  }

  // Each of the sums is [2 outputs, 2 tokens].
  GRAFT_INLINE static void add_columns(I32 (&sums)[kTokenPairs][kOutputPairs], const Int8Slab* x,
                                       const Octet* octets, std::ptrdiff_t col, int end) {
    const Octet* codes = octets + col / 8;
    do {
      I8 tokens[2][kTokenPairs];  // for each of two octets, [2 tokens, 8 columns]
      GRAFT_UNROLL
      for (int pair = 0; pair < kTokenPairs; ++pair) {
        const auto even = load<int64x2_t>(x[2 * pair].codes + col);
        const auto odd = load<int64x2_t>(x[2 * pair + 1].codes + col);
        tokens[0][pair] = as<I8>(vzip1q_s64(even, odd));
        tokens[1][pair] = as<I8>(vzip2q_s64(even, odd));
      }
      GRAFT_UNROLL
      for (int octet = 0; octet < 2; ++octet, ++codes) {
        for_each_sum<kOutputPairs, kTokenPairs>([&](int outputs, int pair) GRAFT_LAMBDA {
          I32& sum = sums[pair][outputs];
          sum = vusmmlaq_s32(sum, (*codes)[outputs], tokens[octet][pair]);
        });
      }
    } while ((col += 16) < end);
  }

  int num_tokens_;
  int block_size_;
};

}  // namespace graft::cpu::GRAFT_ISA
