#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/kv_codes.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace graft::cuda {

// As copy_async, for 4 or 8 bytes.
template <int kBytes>
GRAFT_DEVICE void copy_few_async(std::uint32_t to, const void* from, bool reads) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(reads ? kBytes : 0)
               : "memory");
}

// Streams one KV head of a key range through shared memory, alternating between a tile of keys and
// the tile of their values, if the tiling has those. Tiles start at multiples of tile_keys, and are
// returned as FP16 [tile_keys, kDim]. Tokens outside the range and channels beyond head_dim are
// zero-filled without reading the cache or the block table. All threads of the block must call
// every function.
//
// Each thread copies part of one token of every page, in chunks of 8 channels. 8-bit codes take
// half the space of FP16, so their stages are stored after tile 0, and next() decodes into tile 0.
template <int kDim>
class KvPipeline {
 public:
  GRAFT_DEVICE KvPipeline(const CacheView& cache, int head, const KeyRange& keys, int num_stages,
                          std::byte* shared)
      : cache_(cache), keys_(keys), head_(head), num_stages_(num_stages), shared_(shared) {
#pragma unroll 1
    for (int step = 0; step < num_stages - 1; ++step) start_copy(step);
  }

  [[nodiscard]] GRAFT_DEVICE int first_key() const { return keys_.begin / kKeys * kKeys; }

  // Waits for the next tile and returns its shared memory address. Invalidates the previous tile.
  GRAFT_DEVICE std::uint32_t next() {
    if (num_stages_ == kDeepStages) {
      wait_for_copies<kDeepStages - 2>();
    } else {
      wait_for_copies<kShallowStages - 2>();
    }
    __syncthreads();
    start_copy(step_ + num_stages_ - 1);
    const int stage = stage_of(step_++);
    if (!cache_.has_codes()) return shared_address(tile(stage));
    decode(stage);
    __syncthreads();
    return shared_address(tile(0));
  }

 private:
  static constexpr int kKeys = AttentionTiling{kDim}.tile_keys();
  static constexpr int kRowBytes = AttentionTiling{kDim}.row_bytes();
  static constexpr int kScalesOffset = AttentionTiling{kDim}.scales_offset();
  static constexpr int kStagesOffset = AttentionTiling{kDim}.stages_offset();
  static constexpr int kSides = AttentionTiling{kDim}.has_value_tiles() ? 2 : 1;
  static constexpr int kPages = kKeys / kPageTokens;
  static constexpr int kChunks = kDim / 8;
  static constexpr int kLanes = kAttentionThreads / kPageTokens;  // threads per token

  static GRAFT_DEVICE int token() { return threadIdx.x / kLanes; }
  static GRAFT_DEVICE int lane() { return threadIdx.x % kLanes; }

  // Calls visit(first) for each round of kLanes chunks in which chunk first + lane() exists.
  template <class Visit>
  static GRAFT_DEVICE void for_each_round(const Visit& visit) {
#pragma unroll
    for (int first = 0; first < kChunks; first += kLanes) {
      if (first + kLanes <= kChunks || first + lane() < kChunks) visit(first);
    }
  }

  [[nodiscard]] GRAFT_DEVICE int stage_of(int step) const { return step & (num_stages_ - 1); }
  [[nodiscard]] GRAFT_DEVICE std::byte* tile(int stage) const {
    return shared_ + kStagesOffset + stage * kKeys * kRowBytes;
  }
  [[nodiscard]] GRAFT_DEVICE std::byte* halves(int stage, int page, int first) const {
    return tile(stage) + (page * kPageTokens + token()) * kRowBytes + (first + lane()) * 16;
  }
  // The chunks of one round are adjacent, so that they fall into different banks.
  [[nodiscard]] GRAFT_DEVICE std::byte* codes(int stage, int page, int first) const {
    const int chunk = first * kPageTokens + token() * min(kLanes, kChunks - first) + lane();
    return tile(1) + (stage * kKeys + page * kPageTokens) * kDim + chunk * 8;
  }
  [[nodiscard]] GRAFT_DEVICE float* scale(int stage, int page) const {
    return reinterpret_cast<float*>(shared_ + kScalesOffset) + stage * kKeys + page * kPageTokens +
           token();
  }

  // Past the last tile this commits an empty cp.async group, so that next() can always wait with
  // the same group count.
  GRAFT_DEVICE void start_copy(int step) const {
    const int first = first_key() + step / kSides * kKeys;
    if (first < keys_.end) copy_tile(first, step % kSides, stage_of(step));
    commit_copies();
  }

  GRAFT_DEVICE void copy_tile(int first_key, int side, int stage) const {
    const std::int32_t* entries = keys_.entry_of(first_key);
    bool is_in_range[kPages];
    const std::byte* pages[kPages];
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      const int key = first_key + page * kPageTokens + token();
      is_in_range[page] = keys_.begin <= key && key < keys_.end;
      pages[page] = cache_.page(is_in_range[page] ? __ldg(entries + page) : 0, head_, side);
    }
    const auto reads = [&](int page, int first) {
      return is_in_range[page] && (first + lane()) * 8 < cache_.head_dim;
    };
    const int channel = token() * cache_.head_dim + lane() * 8;
    if (!cache_.has_codes()) {
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        for_each_round([&](int first) {
          copy_async(shared_address(halves(stage, page, first)),
                     pages[page] + 2 * channel + 16 * first, reads(page, first));
        });
      }
      return;
    }
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      for_each_round([&](int first) {
        copy_few_async<8>(shared_address(codes(stage, page, first)),
                          pages[page] + channel + 8 * first, reads(page, first));
      });
      if (lane() != 0) continue;
      copy_few_async<4>(shared_address(scale(stage, page)),
                        pages[page] + cache_.scale_offset(token()), is_in_range[page]);
    }
  }

  GRAFT_DEVICE void decode(int stage) const {
#pragma unroll 1
    for (int page = 0; page < kPages; ++page) {
      const float stored = *scale(stage, page);
      for_each_round([&](int first) {
        // A token that is not finite has a NaN scale, which must not reach the latent channels.
        const bool is_latent = (first + lane()) * 8 < cache_.latent_dim;
        const float factor = is_latent ? fmaxf(stored, 0.0F) : stored;
        const uint2 words = *reinterpret_cast<const uint2*>(codes(stage, page, first));
        float low[4];
        float high[4];
        decode_kv(cache_.encoding, words.x, factor, low);
        decode_kv(cache_.encoding, words.y, factor, high);
        *reinterpret_cast<uint4*>(halves(0, page, first)) = {
            to_half2(low[0], low[1]), to_half2(low[2], low[3]), to_half2(high[0], high[1]),
            to_half2(high[2], high[3])};
      });
    }
  }

  const CacheView cache_;
  const KeyRange keys_;
  const int head_;
  const int num_stages_;
  std::byte* const shared_;
  int step_ = 0;
};

}  // namespace graft::cuda
