#pragma once

#include "backend/cuda/kernels/fragments.h"
#include "backend/cuda/kernels/segments.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

// The epilogue of the tensor-core matmul: it applies the row and token scales, adds each token's
// LoRA term, and applies gain and bias. It works on the output tile in shared memory, so the same
// code serves every decoder, tile size and instruction.

namespace graft::cuda {

extern __shared__ __align__(1024) std::byte matmul_memory[];

// The outputs of a block.
struct OutputTile {
  int first_row;
  int num_rows;
  int first_token;
  int num_tokens;
};

class Epilogue {
 public:
  GRAFT_DEVICE Epilogue(const MatmulProblem& problem, const OutputTile& tile)
      : problem_(problem), tile_(tile) {}

  // Loads the tile's scales and segment indexes into shared memory. Call it while the first weights
  // are in flight, so that the latencies overlap, and follow it with a barrier. Set `prefetches` in
  // one thread block per output tile.
  GRAFT_DEVICE void prepare(bool prefetches) const {
    static_assert(kBlockRows + kMaxTileTokens == kMatmulThreads);
    const int token = static_cast<int>(threadIdx.x) - kBlockRows;
    float scale = 0;
    if (token < 0) {
      if (threadIdx.x < tile_.num_rows) {
        scale = __ldg(problem_.weight.scales + tile_.first_row + threadIdx.x);
      }
    } else if (token < tile_.num_tokens) {
      scale = __ldg(problem_.half_scales + tile_.first_token + token);
    }
    const int member = threadIdx.x % kTeam;
#pragma unroll 1
    for (int i = threadIdx.x / kTeam; i < problem_.num_segments; i += kMatmulThreads / kTeam) {
      const MatmulSegment segment = problem_.segments[i];
      const int begin = max(segment.begin - tile_.first_token, 0);
      const int end = min(segment.end - tile_.first_token, tile_.num_tokens);
#pragma unroll 1
      for (int t = begin + member; t < end; t += kTeam) header().segment_of_token[t] = i;
      if (prefetches && begin < end) prefetch_terms(segment, member);
    }
    header().scales[threadIdx.x] = scale;
  }

  // Scales and stores the sum for one row and token. This overwrites the pipeline's stages, so the
  // main loop must have ended.
  GRAFT_DEVICE static void put(int row, int token, float sum) {
    result(row, token) = sum * (header().scales[row] * header().scales[kBlockRows + token]);
  }

  // All threads must call this, after their last put().
  GRAFT_DEVICE void finish(const LowRankRows& low_rank) const {
    __syncthreads();
    if (low_rank.cols > 0) {
      if (uniform_warp_index() * kStep < tile_.num_rows) add_adapters(low_rank);
      __syncthreads();
    }
    store();
  }

 private:
  struct Header {
    float scales[kBlockRows + kMaxTileTokens];  // of the rows, and then of the tokens
    int segment_of_token[kMaxTileTokens];
  };
  static_assert(sizeof(Header) <= kMatmulHeaderBytes);

  static constexpr int kTeam = 8;         // threads that prepare one segment
  static constexpr int kPieceTokens = 8;  // the width of an mma
  static constexpr int kPiecesAtOnce = 4;

  // Up to kPieceTokens consecutive tokens of one segment. With no adapter, its rank is 0.
  struct Piece {
    int first_token = 0;
    int num_tokens = 0;
    int rank = 0;
    const std::byte* lora_b = nullptr;
    float scale = 0;

    // An index past the end gives the piece's last token.
    [[nodiscard]] GRAFT_DEVICE int token(int index) const {
      return first_token + min(index, num_tokens - 1);
    }

    // Fetches the piece that `lane` holds. For lane -1 the result has LoRA rank 0.
    [[nodiscard]] GRAFT_DEVICE Piece of_lane(int lane) const {
      const auto take = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      const int its_rank = take(rank);
      return {take(first_token), take(num_tokens), lane < 0 ? 0 : its_rank,
              reinterpret_cast<const std::byte*>(take(reinterpret_cast<std::uintptr_t>(lora_b))),
              take(scale)};
    }
  };

  GRAFT_DEVICE static Header& header() { return *reinterpret_cast<Header*>(matmul_memory); }

  GRAFT_DEVICE static float& result(int row, int token) {
    return reinterpret_cast<float*>(matmul_memory +
                                    kMatmulHeaderBytes)[token * kResultStride + row];
  }

  [[nodiscard]] GRAFT_DEVICE const MatmulSegment& segment_of(int token) const {
    return problem_.segments[header().segment_of_token[token]];
  }

  // Prefetches the tile's rows of an array into L2.
  template <class Row>
  GRAFT_DEVICE void prefetch_rows(const Row* rows, int member) const {
    constexpr int kRowsPerLine = 128 / sizeof(Row);
#pragma unroll 1
    for (int i = member * kRowsPerLine; i < tile_.num_rows; i += kTeam * kRowsPerLine) {
      prefetch_to_l2(rows + tile_.first_row + i);
    }
  }

  GRAFT_DEVICE void prefetch_terms(const MatmulSegment& segment, int member) const {
    constexpr int kMaxOctets = 16;  // more would hold up the main loop
    const int rows = problem_.weight.rows;
    if (segment.gain != nullptr) prefetch_rows(segment.gain, member);
    if (segment.bias != nullptr) prefetch_rows(segment.bias, member);
    if (segment.rank == 0) return;
    prefetch_rows(row_scales_of(segment.lora_b, rows, segment.rank), member);
    const auto* octets = reinterpret_cast<const uint4*>(segment.lora_b);
#pragma unroll 1
    for (int i = min(count_octets(segment.rank), kMaxOctets); i > 0; --i, octets += rows) {
      prefetch_rows(octets, member);
    }
  }

  // Adds scale * B (A x), with one warp per row tile. Each token has its own column of the mma, so
  // its result depends neither on how tokens are grouped into pieces nor on other tokens' values.
  GRAFT_DEVICE void add_adapters(const LowRankRows& low_rank) const {
#pragma unroll 1
    for (int first = 0; first < tile_.num_tokens; first += kWarpSize) {
      // Each lane describes the piece that would start at its token.
      const int token = first + threadIdx.x % kWarpSize;
      Piece own;
      if (token < tile_.num_tokens) {
        const MatmulSegment& segment = segment_of(token);
        const int begin = max(segment.begin - tile_.first_token, 0);
        const int end = min(segment.end - tile_.first_token, tile_.num_tokens);
        if ((token - begin) % kPieceTokens == 0) {
          own = {token, min(end - token, kPieceTokens), segment.rank, segment.lora_b,
                 segment.scale};
        }
      }
      unsigned starts = __ballot_sync(kAllLanes, own.rank > 0);
      while (starts != 0) {
        int lanes[kPiecesAtOnce];
#pragma unroll
        for (int& lane : lanes) {
          lane = __ffs(starts) - 1;
          starts &= starts - 1;
        }
        add_pieces(own, lanes, low_rank);
      }
    }
  }

  // The loads of several pieces are issued together, because in decode each piece belongs to a
  // different adapter. To save registers, a piece stays in its lane and is shuffled in at each use.
  GRAFT_DEVICE void add_pieces(const Piece& own, const int (&lanes)[kPiecesAtOnce],
                               const LowRankRows& low_rank) const {
    const int lane = threadIdx.x % kWarpSize;
    const int g = lane / 4;
    const int c = lane % 4;
    const int first_row = threadIdx.x / kWarpSize * kStep;
    const int rows = problem_.weight.rows;
    const auto row_of_b = [&](int i) { return min(tile_.first_row + first_row + i, rows - 1); };
    const std::size_t scratch_row = problem_.first_scratch_row + tile_.first_token;
    const float* low_rank_scales = low_rank.scales + scratch_row;
    const auto* low_rank_octets =
        reinterpret_cast<const uint4*>(low_rank.halves + scratch_row * low_rank.cols);
    float scales[kPiecesAtOnce] = {};  // lanes 0-15: B's row scales; lanes 16-23: those of A x
    int max_rank = 0;
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const Piece piece = own.of_lane(lanes[i]);
      max_rank = max(max_rank, piece.rank);
      const float* scale = lane < kStep
                               ? row_scales_of(piece.lora_b, rows, piece.rank) + row_of_b(lane)
                               : low_rank_scales + piece.token(lane - kStep);
      if (piece.rank > 0) scales[i] = __ldg(scale);
    }
    float sums[kPiecesAtOnce][4] = {};
#pragma unroll 1
    for (int first = 0; first < max_rank; first += 4 * kOctet) {
      const int octet = first / kOctet + c;
      const unsigned upper = octet * rows + row_of_b(g);
      const unsigned lower = octet * rows + row_of_b(g + 8);
      uint4 b[kPiecesAtOnce][2] = {};
      uint4 x[kPiecesAtOnce] = {};
      bool has_terms[kPiecesAtOnce];
#pragma unroll
      for (int i = 0; i < kPiecesAtOnce; ++i) {
        const Piece piece = own.of_lane(lanes[i]);
        has_terms[i] = first < piece.rank;
        if (octet * kOctet >= piece.rank) continue;
        const auto* of_b = reinterpret_cast<const uint4*>(piece.lora_b);
        b[i][0] = __ldg(of_b + upper);
        b[i][1] = __ldg(of_b + lower);
        x[i] = __ldg(low_rank_octets + (piece.token(g) * (low_rank.cols / kOctet) + octet));
      }
#pragma unroll
      for (int i = 0; i < kPiecesAtOnce; ++i) {
        if (has_terms[i]) mma_octets(sums[i], b[i][0], b[i][1], x[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce && lanes[i] >= 0; ++i) {
      const Piece piece = own.of_lane(lanes[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = g + j / 2 * 8;
        const int token = 2 * c + j % 2;
        const float delta = sums[i][j] * (__shfl_sync(kAllLanes, scales[i], row) *
                                          __shfl_sync(kAllLanes, scales[i], kStep + token));
        if (token >= piece.num_tokens) continue;
        float& value = result(first_row + row, piece.first_token + token);
        value = fmaf(delta, piece.scale, value);
      }
    }
  }

  GRAFT_DEVICE void store() const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int token = threadIdx.x / kWarpSize; token < tile_.num_tokens; token += kMatmulWarps) {
      const float* gain = segment_of(token).gain;
      const float* bias = segment_of(token).bias;
      float values[kBlockRows / kWarpSize];
#pragma unroll
      for (int i = 0; i < kBlockRows / kWarpSize; ++i) {
        const int row = min(i * kWarpSize + lane, tile_.num_rows - 1);
        values[i] = apply_gain_and_bias(result(row, token), gain, bias, tile_.first_row + row);
      }
      float* out = problem_.out + tile_.first_row +
                   static_cast<std::size_t>(tile_.first_token + token) * problem_.weight.rows;
#pragma unroll
      for (int i = 0; i < kBlockRows / kWarpSize; ++i) {
        if (i * kWarpSize + lane < tile_.num_rows) out[i * kWarpSize + lane] = values[i];
      }
    }
  }

  const MatmulProblem& problem_;
  OutputTile tile_;
};

}  // namespace graft::cuda
