#pragma once

#include "backend/cuda/kernels/fragments.h"
#include "backend/cuda/kernels/segments.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

// The epilogue of the tensor-core matmuls: it applies the row and token scales, adds each token's
// LoRA term, and applies gain and bias. Each warp works alone, on the sums in its registers.

namespace graft::cuda {

// The outputs of a work item.
struct OutputTile {
  int first_row;
  int num_rows;
  int first_token;
  int num_tokens;
};

// One warp's 16 rows and 8 * kTiles tokens, in the layout of an mma: sums[i][j] of lane 4 * g + c
// belongs to row g + j / 2 * 8 and token 8 * i + 2 * c + j % 2. A whole warp calls each function.
template <int kTiles>
class Epilogue {
 public:
  static constexpr int kTokenWords = (8 * kTiles + kWarpSize - 1) / kWarpSize;

  // Lane i holds the scales of row i % 16 and of tokens i, i + 32 and so on.
  struct Scales {
    float row = 0;
    float tokens[kTokenWords] = {};
  };

  // `row_tile` and `first_token` are counted within `tile`.
  GRAFT_DEVICE Epilogue(const MatmulProblem& problem, const OutputTile& tile, int row_tile,
                        int first_token)
      : problem_(problem),
        first_row_(tile.first_row + row_tile * kStep),
        first_token_(tile.first_token + first_token),
        num_tokens_(
            row_tile * kStep < tile.num_rows ? min(tile.num_tokens - first_token, 8 * kTiles) : 0) {
  }

  // Prefetches the rows' adapters, gains and biases to L2, and returns whether there are any.
  GRAFT_DEVICE bool prefetch_terms() const {
    constexpr int kMaxOctets = 16;  // more would hold up the main loop
    const int rows = problem_.weight.rows;
    bool has_any = false;
#pragma unroll 1
    for (int index = lane(); index < problem_.num_segments; index += kWarpSize) {
      const MatmulSegment& segment = problem_.segments[index];
      if (!has_terms(segment)) continue;
      has_any = true;
      if (segment.gain != nullptr) prefetch_to_l2(segment.gain + first_row_);
      if (segment.bias != nullptr) prefetch_to_l2(segment.bias + first_row_);
      if (segment.rank == 0) continue;
      prefetch_to_l2(row_scales_of(segment.lora_b, rows, segment.rank) + first_row_);
      const auto* octets = reinterpret_cast<const uint4*>(segment.lora_b);
#pragma unroll 1
      for (int i = min(count_octets(segment.rank), kMaxOctets); i > 0; --i, octets += rows) {
        prefetch_to_l2(octets + first_row_);
        prefetch_to_l2(octets + row_at(8));
      }
    }
    return __any_sync(kAllLanes, has_any);
  }

  [[nodiscard]] GRAFT_DEVICE Scales load_scales() const {
    Scales scales{__ldg(problem_.weight.scales + row_at(lane() % kStep))};
#pragma unroll
    for (int word = 0; word < kTokenWords; ++word) {
      const int token = word * kWarpSize + lane();
      if (token < num_tokens_) scales.tokens[word] = problem_.half_scales[first_token_ + token];
    }
    return scales;
  }

  // `may_have_terms` must be true unless prefetch_terms() has returned false.
  GRAFT_DEVICE void finish(float (*sums)[4], const Scales& scales, bool may_have_terms,
                           const LowRankRows& low_rank) const {
    if (num_tokens_ <= 0) return;
    const float of_row[] = {row_scale(scales.row, 0), row_scale(scales.row, 1)};
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const float of_token[] = {token_scale(scales.tokens, i, 0), token_scale(scales.tokens, i, 1)};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] *= of_row[j / 2] * of_token[j % 2];
    }
    if (may_have_terms) {
#pragma unroll 1
      for (int first = 0; first < problem_.num_segments; first += kWarpSize) {
        add_terms(sums, first, low_rank);
      }
    }
    store(sums);
  }

 private:
  static constexpr int kRankStep = 4 * kOctet;  // of one mma_octets call
  // In decode each segment has another adapter, so the loads of several are issued together.
  static constexpr int kSegmentsAtOnce = kTiles == 4 ? 2 : 4;

  // A lane's share of the first kRankStep columns of A x, and the scales of its tokens.
  struct LowRankInputs {
    uint4 tiles[kTiles];
    float scales[kTokenWords];
  };

  // A lane's share of the first kRankStep columns of B, and the scale of row lane % 16.
  struct LoraRows {
    uint4 upper;
    uint4 lower;
    float scale;
  };

  GRAFT_DEVICE static int lane() { return threadIdx.x % kWarpSize; }
  GRAFT_DEVICE static int g() { return lane() / 4; }
  GRAFT_DEVICE static int c() { return lane() % 4; }

  GRAFT_DEVICE static float row_scale(float held, int half) {
    return __shfl_sync(kAllLanes, held, g() + 8 * half);
  }
  GRAFT_DEVICE static float token_scale(const float (&held)[kTokenWords], int tile, int odd) {
    return __shfl_sync(kAllLanes, held[tile / 4], tile % 4 * 8 + 2 * c() + odd);
  }

  // A row past the weight's end reads as the last one.
  [[nodiscard]] GRAFT_DEVICE int row_at(int index) const {
    return min(first_row_ + index, problem_.weight.rows - 1);
  }
  [[nodiscard]] GRAFT_DEVICE int begin_of(const MatmulSegment& segment) const {
    return max(segment.begin - first_token_, 0);
  }
  [[nodiscard]] GRAFT_DEVICE int end_of(const MatmulSegment& segment) const {
    return min(segment.end - first_token_, num_tokens_);
  }
  [[nodiscard]] GRAFT_DEVICE bool has_terms(const MatmulSegment& segment) const {
    return (begin_of(segment) < end_of(segment)) &
           ((segment.rank > 0) | (segment.gain != nullptr) | (segment.bias != nullptr));
  }

  [[nodiscard]] GRAFT_DEVICE uint4 load_octet(const LowRankRows& low_rank, int token,
                                              int first_col) const {
    const std::size_t row = problem_.first_scratch_row + first_token_ + token;
    return reinterpret_cast<const uint4*>(low_rank.halves + row * low_rank.cols + first_col)[c()];
  }

  // Each lane passes the tokens [begin, end) of one adapter. Other tokens' A x is never written.
  GRAFT_DEVICE LowRankInputs load_low_rank(int begin, int end, const LowRankRows& low_rank) const {
    const std::size_t first = problem_.first_scratch_row + first_token_;
    LowRankInputs inputs{};
    const auto bits_below = [](int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); };
#pragma unroll
    for (int word = 0; word < kTokenWords; ++word) {
      const int at = word * kWarpSize;
      const unsigned adapted =
          __reduce_or_sync(kAllLanes, bits_below(end - at) & ~bits_below(begin - at));
      if (adapted >> lane() & 1) inputs.scales[word] = low_rank.scales[first + at + lane()];
#pragma unroll
      for (int i = 4 * word; i < std::min(4 * word + 4, kTiles); ++i) {
        const int token = 8 * i + g();
        if (adapted >> token % kWarpSize & 1) inputs.tiles[i] = load_octet(low_rank, token, 0);
      }
    }
    return inputs;
  }

  // Leaves `rows` as it is for a lane whose octet lies past the LoRA rank.
  GRAFT_DEVICE void load_b(const MatmulSegment& segment, int first_col, LoraRows& rows) const {
    const int octet = first_col / kOctet + c();
    if (octet * kOctet >= segment.rank) return;
    const uint4* column = reinterpret_cast<const uint4*>(segment.lora_b) +
                          static_cast<std::size_t>(octet) * problem_.weight.rows;
    rows.upper = __ldg(column + row_at(g()));
    rows.lower = __ldg(column + row_at(g() + 8));
  }

  // Applies the terms of up to 32 segments, from number `first` on.
  GRAFT_DEVICE void add_terms(float (*sums)[4], int first, const LowRankRows& low_rank) const {
    const MatmulSegment* segments = problem_.segments + first;
    const bool exists = first + lane() < problem_.num_segments;
    const MatmulSegment& own = segments[exists ? lane() : 0];
    unsigned waiting = __ballot_sync(kAllLanes, exists && has_terms(own));
    if (waiting == 0) return;
    const LowRankInputs inputs =
        load_low_rank(begin_of(own), exists && own.rank > 0 ? end_of(own) : 0, low_rank);
    while (waiting != 0) {
      LoraRows batch[kSegmentsAtOnce] = {};
      unsigned ahead = waiting;
#pragma unroll
      for (LoraRows& rows : batch) {
        if (ahead == 0) break;
        const MatmulSegment& segment = segments[__ffs(ahead) - 1];
        ahead &= ahead - 1;
        if (segment.rank == 0) continue;
        load_b(segment, 0, rows);
        rows.scale = __ldg(row_scales_of(segment.lora_b, problem_.weight.rows, segment.rank) +
                           row_at(lane() % kStep));
      }
      // Unrolling this loop would repeat much code, so the batch is shifted instead of indexed.
#pragma unroll 1
      for (; waiting != ahead; waiting &= waiting - 1) {
        add_segment(sums, segments[__ffs(waiting) - 1], batch[0], inputs, low_rank);
#pragma unroll
        for (int i = 1; i < kSegmentsAtOnce; ++i) batch[i - 1] = batch[i];
      }
    }
  }

  GRAFT_DEVICE void add_higher_ranks(float (&products)[4], const MatmulSegment& segment, int token,
                                     const LowRankRows& low_rank) const {
    // Keeps the compiler from holding every token tile's address in registers.
    asm volatile("" : "+r"(token));
    token = min(max(token + g(), begin_of(segment)), end_of(segment) - 1);
#pragma unroll 1
    for (int col = kRankStep; col < segment.rank; col += kRankStep) {
      LoraRows b{};
      load_b(segment, col, b);
      mma_octets(products, b.upper, b.lower, load_octet(low_rank, token, col));
    }
  }

  // Each token has its own column of the mma, so its result does not depend on other tokens'.
  GRAFT_DEVICE void add_segment(float (*sums)[4], const MatmulSegment& segment, const LoraRows& b,
                                const LowRankInputs& inputs, const LowRankRows& low_rank) const {
    const int begin = begin_of(segment);
    const int end = end_of(segment);
    // Whether the segment has the lane's token number `index`, counted from its token 2 * c.
    const auto holds = [first = begin - 2 * c(), last = end - 2 * c()](int index) {
      return first <= index && index < last;
    };
    if (const int rank = segment.rank; rank > 0) {
      const float of_row[] = {row_scale(b.scale, 0), row_scale(b.scale, 1)};
      const float scale = segment.scale;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        if (end <= 8 * i || begin >= 8 * i + 8) continue;
        float products[4] = {};
        mma_octets(products, b.upper, b.lower, inputs.tiles[i]);
        if (rank > kRankStep) add_higher_ranks(products, segment, 8 * i, low_rank);
        const float of_token[] = {token_scale(inputs.scales, i, 0),
                                  token_scale(inputs.scales, i, 1)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float delta = products[j] * (of_row[j / 2] * of_token[j % 2]);
          if (holds(8 * i + j % 2)) sums[i][j] = fmaf(delta, scale, sums[i][j]);
        }
      }
    }
    if (segment.gain == nullptr && segment.bias == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Neither a factor of 1 nor an addend of -0 changes a bit.
      const int row = row_at(g() + 8 * half);
      const float gain = segment.gain == nullptr ? 1.0F : __ldg(segment.gain + row);
      const float bias = segment.bias == nullptr ? -0.0F : __ldg(segment.bias + row);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        float& sum = sums[i / 2][2 * half + i % 2];
        if (holds(i / 2 * 8 + i % 2)) sum = sum * gain + bias;
      }
    }
  }

  GRAFT_DEVICE void store(const float (*sums)[4]) const {
    const int rows = problem_.weight.rows;
    const int row = first_row_ + g();
    float* out = problem_.out + static_cast<std::size_t>(first_token_ + 2 * c()) * rows + row;
    __builtin_assume(__isGlobal(out));
    const int tokens_left = num_tokens_ - 2 * c();
#pragma unroll
    for (int i = 0; i < kTiles; ++i, out += 8 * static_cast<std::size_t>(rows)) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (8 * i + j % 2 < tokens_left && row + j / 2 * 8 < rows) {
          out[j % 2 * rows + j / 2 * 8] = sums[i][j];
        }
      }
    }
  }

  const MatmulProblem& problem_;
  int first_row_;
  int first_token_;
  int num_tokens_;  // 0 or less if the warp has no outputs
};

}  // namespace graft::cuda
