#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/kv_codes.cuh"

// Attention in float32, for heads of any size. A warp processes one query, 32 keys at a time. Each
// lane first scores one key, and then accumulates the weighted values for its own channels.

namespace graft::cuda {
namespace {

// Element is float, std::uint16_t for FP16, or std::uint8_t for codes.
template <class Element>
struct CachedRow {
  const Element* elements;
  float scale;

  static GRAFT_DEVICE CachedRow at(const CacheView& cache, const std::byte* page, int token) {
    const auto* scale = reinterpret_cast<const float*>(page + cache.scale_offset(token));
    return {reinterpret_cast<const Element*>(page) + token * cache.head_dim,
            sizeof(Element) == 1 ? *scale : 1.0F};
  }

  [[nodiscard]] GRAFT_DEVICE float read(CacheEncoding encoding, int channel) const {
    const Element element = __ldg(elements + channel);
    if constexpr (sizeof(Element) == 1) {
      return decode_kv(encoding, element, scale);
    } else if constexpr (sizeof(Element) == 2) {
      return half_to_float(element);
    } else {
      return element;
    }
  }
};

template <class Element>
GRAFT_DEVICE void attend_one_query(const AttentionArgs& args) {
  __shared__ float weights[kWarpSize];
  __shared__ CachedRow<Element> values[kWarpSize];
  const CacheView& cache = args.cache;
  const int lane = threadIdx.x;
  const int head = blockIdx.x / args.group_size % cache.num_heads;
  const int num_query_heads = args.group_size * cache.num_heads;
  const int row = blockIdx.x / num_query_heads;
  const KeyRange keys = args.visible[row];
  const float* query = args.q + std::size_t{blockIdx.x} * cache.head_dim;
  float* out = args.out + std::size_t{blockIdx.x} * cache.value_dim();

  float largest = -infinity();
  float total = 0.0F;
  for (int first = keys.begin; first < keys.end; first += kWarpSize) {
    const int count = min(kWarpSize, keys.end - first);
    float score = -infinity();
    if (lane < count) {
      const int block = *keys.entry_of(first + lane);
      const int token = (first + lane) % kPageTokens;
      const auto key = CachedRow<Element>::at(cache, cache.page(block, head, kKeySide), token);
      values[lane] = CachedRow<Element>::at(cache, cache.page(block, head, kValueSide), token);
      float sum = 0.0F;
#pragma unroll 4
      for (int i = 0; i < cache.head_dim; ++i) {
        sum = fmaf(query[i], key.read(cache.encoding, i), sum);
      }
      score = sum * args.scale;
      if (args.score_cap != 0.0F) score = args.score_cap * tanhf(score / args.score_cap);
      if (const DistanceBias& bias = args.bias; bias.values != nullptr) {
        score += bias.of(blockIdx.x % num_query_heads, first + lane - bias.query_indexes[row]);
      }
    }
    const float earlier = largest;
    largest = fmaxf(earlier, warp_reduce(score, [](float a, float b) { return fmaxf(a, b); }));
    const float decay = expf(earlier - largest);
    const float weight = expf(score - largest);
    weights[lane] = weight;
    total = fmaf(total, decay, warp_sum(weight));
    __syncwarp();

    // `out` holds unnormalized sums until the last iteration divides them by the softmax total.
    float divisor = 1.0F;
    if (first + count == keys.end) {
      divisor = total + (args.sinks == nullptr ? 0.0F : expf(args.sinks[blockIdx.x] - largest));
    }
    for (int i = lane; i < cache.value_dim(); i += kWarpSize) {
      float sum = 0.0F;
#pragma unroll 4
      for (int key = 0; key < count; ++key) {
        sum = fmaf(weights[key], values[key].read(cache.encoding, i), sum);
      }
      out[i] = (first == keys.begin ? sum : fmaf(out[i], decay, sum)) / divisor;
    }
    __syncwarp();
  }
}

}  // namespace

GRAFT_KERNEL(kPlainAttentionThreads) attend_plain(const AttentionArgs args) {
  if (args.cache.has_codes()) return attend_one_query<std::uint8_t>(args);
  if (args.cache.encoding == CacheEncoding::kF16) return attend_one_query<std::uint16_t>(args);
  attend_one_query<float>(args);
}

}  // namespace graft::cuda
