#include <cfloat>

#include "backend/cuda/kernels/kv_codes.cuh"
#include "backend/cuda/kernels/overlap.cuh"
#include "backend/cuda/kernels/rope.h"

namespace graft::cuda {
namespace {

// Does the range reduction in double precision, with an error below 2e-9 for angles up to 2^24.
// sincosf is avoided because its range reduction uses an array in local memory.
GRAFT_DEVICE void sine_and_cosine(float angle, float& sine, float& cosine) {
  constexpr double kQuarterTurnsPerRadian = 0.6366197723675813431;
  const double quarter_turns = angle * kQuarterTurnsPerRadian;
  const long long whole = __double2ll_rn(quarter_turns);
  float y;
  float x;
  sincospif(static_cast<float>(quarter_turns - static_cast<double>(whole)) * 0.5F, &y, &x);
  const float sign = (whole & 2) != 0 ? -1.0F : 1.0F;
  sine = sign * ((whole & 1) != 0 ? x : y);
  cosine = sign * ((whole & 1) != 0 ? -y : x);
}

// index = row * num_heads + head.
GRAFT_DEVICE void rotate_head(const HeadRotation& rotation, int index, int lane) {
  const int count = rotation.num_angles;
  float* head = rotation.x + std::int64_t{index} * rotation.head_dim + rotation.first_channel;
  const float* angles = rotation.angles + std::int64_t{index / rotation.num_heads} * 2 * count;
#pragma unroll 1
  for (int i = lane; i < count; i += kWarpSize) {
    float* first = head + (rotation.pairs_neighbours ? 2 * i : i);
    float* second = first + (rotation.pairs_neighbours ? 1 : count);
    const float x = *first;
    const float y = *second;
    const float cosine = angles[i];
    const float sine = angles[count + i];
    *first = x * cosine - y * sine;
    *second = y * cosine + x * sine;
  }
}

// One head of one token's key or value, to be encoded and stored in the cache.
class CacheEntry {
 public:
  GRAFT_DEVICE CacheEntry(const CacheWrite& write, const float* values, int head, int side,
                          int lane)
      : cache_(write.cache), values_(values), lane_(lane) {
    // Compared as integers, NaNs exceed every other magnitude.
    int bits = 0;
    for (int i = lane; i < cache_.head_dim; i += kWarpSize) {
      bits = max(bits, __float_as_int(values[i]) & 0x7FFFFFFF);
    }
    float largest = __int_as_float(warp_reduce(bits, [](int a, int b) { return max(a, b); }));
    if (cache_.has_codes() && largest < infinity()) {
      scale_ = cache_.encoding == CacheEncoding::kInt8 ? fmaxf(largest, FLT_MIN * 127) / 127
                                                       : write.fp8_scales[2 * head + side];
      largest = decode_kv(cache_.encoding, encode_kv(cache_.encoding, largest / scale_), scale_);
    }
    fits_ = largest < write.limit;
  }

  [[nodiscard]] GRAFT_DEVICE bool fits() const { return fits_; }

  // If !is_sound, every channel but the latent ones reads back as `substitute`: zero or NaN.
  GRAFT_DEVICE void store(std::byte* page, int token, bool is_sound, float substitute) const {
    std::byte* row = page + token * cache_.row_bytes();
#pragma unroll 1
    for (int i = lane_; i < cache_.head_dim; i += kWarpSize) {
      const float value = is_sound ? values_[i] : i < cache_.latent_dim ? 0.0F : substitute;
      if (cache_.encoding == CacheEncoding::kF32) {
        reinterpret_cast<float*>(row)[i] = value;
      } else if (cache_.encoding == CacheEncoding::kF16) {
        reinterpret_cast<std::uint16_t*>(row)[i] = to_half(value);
      } else {
        row[i] = std::byte{is_sound ? encode_kv(cache_.encoding, value / scale_) : std::uint8_t{}};
      }
    }
    if (cache_.has_codes() && lane_ == 0) {
      *reinterpret_cast<float*>(page + cache_.scale_offset(token)) = is_sound ? scale_ : substitute;
    }
  }

 private:
  const CacheView cache_;
  const float* values_;
  int lane_;
  float scale_ = 1.0F;
  bool fits_;
};

GRAFT_DEVICE void store_head(const CacheWrite& write, const float* keys, int index, int lane) {
  const CacheView& cache = write.cache;
  const int slot = write.slots[index / cache.num_heads];
  if (slot < 0) return;
  const int head = index % cache.num_heads;
  const std::int64_t offset = std::int64_t{index} * cache.head_dim;
  const CacheEntry key(write, keys + offset, head, kKeySide, lane);
  const int block = slot / kPageTokens;
  if (cache.latent_dim > 0) {
    return key.store(cache.page(block, head, kKeySide), slot % kPageTokens, key.fits(),
                     not_a_number());
  }
  const CacheEntry value(write, write.values + offset, head, kValueSide, lane);
  const bool is_sound = key.fits() && value.fits();
  key.store(cache.page(block, head, kKeySide), slot % kPageTokens, is_sound, not_a_number());
  value.store(cache.page(block, head, kValueSide), slot % kPageTokens, is_sound, 0.0F);
}

}  // namespace

GRAFT_KERNEL(kRopeThreads) rope_angles(const RopeAnglesArgs args) {
  const unsigned index = blockIdx.x * kRopeThreads + threadIdx.x;
  const int row = index / args.num_angles;
  const int i = index % args.num_angles;
  if (row >= args.num_rows) return;
  const int position = args.positions[3 * row + (args.axes == nullptr ? 0 : args.axes[i])];
  float sine;
  float cosine;
  // The product is rounded to float32, as in transformers.
  sine_and_cosine(static_cast<float>(position) * args.frequencies[i], sine, cosine);
  float* out = args.out + std::int64_t{row} * 2 * args.num_angles;
  out[i] = cosine * args.factor;
  out[args.num_angles + i] = sine * args.factor;
}

GRAFT_KERNEL(kRopeThreads) rotate_and_store(const RotateAndStoreArgs args) {
  allow_next_kernel();
  wait_for_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize;
  int index = blockIdx.x * kRopeHeadsPerBlock + threadIdx.x / kWarpSize;
  if (index < args.other.count()) return rotate_head(args.other, index, lane);
  index -= args.other.count();
  if (index >= args.keys.count()) return;
  rotate_head(args.keys, index, lane);
  if (args.write.slots == nullptr) return;
  __syncwarp();
  store_head(args.write, args.keys.x, index, lane);
}

}  // namespace graft::cuda
