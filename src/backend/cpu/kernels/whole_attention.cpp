#include <utility>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"
#include "backend/cpu/kernels/tiles.h"

// Each lane holds one query. Keys and values are then only broadcast, so they are read where they
// lie, and the softmax needs no sum across lanes.

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kMaxVectors = smaller(4, kAccumulators / kMaxTileTokens);

// 2^x for x <= 0, within 2e-7 of it, in two thirds of exp2()'s steps. It is 0 from -127 down.
GRAFT_INLINE F32 softmax_weight(F32 x) {
  constexpr float kBias = kRoundingBias + 127;  // leaves a float's exponent field in the low bits
  const F32 bounded = larger(x, splat(-127.0F));
  const F32 biased = bounded + kBias;
  const F32 fraction = bounded - (biased - kBias);
  F32 series = splat(1.32647423e-3F);
  series = multiply_add(series, fraction, splat(9.67151798e-3F));
  series = multiply_add(series, fraction, splat(5.55073376e-2F));
  series = multiply_add(series, fraction, splat(2.4022242e-1F));
  series = multiply_add(series, fraction, splat(6.93146978e-1F));
  return multiply_add(series, fraction, splat(1.0F)) * as<F32>(as<U32>(biased) << 23);
}

template <int kHalf, int... kLane>
GRAFT_INLINE F32 interleave(F32 a, F32 b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return F32{(kLane % 2 == 0 ? a : b)[kHalf * kLanes / 2 + kLane / 2]...};
}

// Each round interleaves row i with row i + kLanes / 2.
GRAFT_INLINE void transpose(F32 (&rows)[kLanes]) {
  constexpr auto kIndexes = std::make_integer_sequence<int, kLanes>();
  GRAFT_UNROLL
  for (int size = 1; size < kLanes; size *= 2) {
    F32 mixed[kLanes];
    GRAFT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kIndexes);
      mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2], kIndexes);
    }
    GRAFT_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Writes up to kLanes queries as [channels, queries], times `factor`. Spare lanes repeat the last.
[[gnu::noinline]] void read_queries(const WholeAttentionTask& task, int first, float factor,
                                    F32* out, int stride) {
  const int last = task.end_query - 1;
  for_each_piece(task.head_dim, [&](Piece piece) GRAFT_LAMBDA {
    F32 square[kLanes];
    GRAFT_UNROLL
    for (int i = 0; i < kLanes; ++i)
      square[i] = piece.read(task.q + smaller(first + i, last) * task.q_stride);
    transpose(square);
    GRAFT_UNROLL
    for (int i = 0; i < kLanes; ++i) out[(piece.offset + i) * stride] = square[i] * factor;
  });
}

// The reverse, with a factor for each query.
[[gnu::noinline]] void write_outputs(const WholeAttentionTask& task, int first, F32 factors,
                                     const F32* in, int stride) {
  const int count = task.end_query - first;
  for_each_piece(task.head_dim, [&](Piece piece) GRAFT_LAMBDA {
    F32 square[kLanes];
    GRAFT_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = in[(piece.offset + i) * stride] * factors;
    transpose(square);
    GRAFT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) piece.write(task.out + (first + i) * task.q_stride, square[i]);
    }
  });
}

// sums[r][v] += sum over i < count of a[r * row_stride + i * step] * b[i][v], in order.
template <int kRows, int kVectors>
GRAFT_INLINE void accumulate(F32 (&sums)[kRows][kVectors], const float* a,
                             std::ptrdiff_t row_stride, std::ptrdiff_t step, const F32* b,
                             int count) {
  do {
    F32 vectors[kVectors];
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = as<F32>(in_register(as<U8>(b[v])));
    for_each_sum<kRows, kVectors>([&](int r, int v) GRAFT_LAMBDA {
      sums[r][v] = multiply_add(splat(a[r * row_stride]), vectors[v], sums[r][v]);
    });
    a += step;
    b += kVectors;
  } while (--count > 0);
}

// The online softmax of kVectors * kLanes queries. Its matrices have a row of kVectors vectors for
// each channel or key, and its scores are in units of ln 2.
template <int kVectors>
class QueryBlock {
 public:
  QueryBlock(const WholeAttentionTask& task, int first_query)
      : task_(task),
        first_query_(first_query),
        queries_(reinterpret_cast<F32*>(task.scratch)),
        values_(queries_ + task.padded_dim * kVectors),
        scores_(values_ + task.padded_dim * kVectors) {}

  void run() {
    for (int v = 0; v < kVectors; ++v) {
      read_queries(task_, first_query_ + v * kLanes, task_.scale * kLog2E, queries_ + v, kVectors);
      maxima_[v] = splat(-__FLT_MAX__);
      totals_[v] = F32{};
    }
    for (int i = 0; i < task_.padded_dim * kVectors; ++i) values_[i] = F32{};
    const int end_query = smaller(task_.end_query, first_query_ + kQueries);
    const int end_key = smaller(task_.num_keys, end_query + task_.reach);
    for (int key = larger(0, first_query_ - task_.reach); key < end_key;) {
      const int end = smaller(end_key, (key / kWholeSpanKeys + 1) * kWholeSpanKeys);
      add_span(key, end - key);
      key = end;
    }
    for (int v = 0; v < kVectors; ++v) {
      write_outputs(task_, first_query_ + v * kLanes, 1.0F / totals_[v], values_ + v, kVectors);
    }
  }

 private:
  static constexpr int kQueries = kVectors * kLanes;
  static constexpr int kMaxRows = kVectors <= 2 && kAccumulators >= 16 ? 8 : kMaxTileTokens;

  void add_span(int first_key, int num_keys) {
    for_each_token_tile<kMaxRows>(num_keys, [&](auto keys, int key) {
      score<keys.value>(first_key + key, scores_ + key * kVectors);
    });
    if (task_.distance_bias != nullptr || task_.reach < task_.num_keys)
      add_bias_and_mask(first_key, num_keys);
    weigh(num_keys);
    const float* values = task_.v + first_key * task_.kv_stride;
    for_each_token_tile<kMaxRows>(task_.head_dim, [&](auto channels, int channel) {
      add_values<channels.value>(values + channel, num_keys, values_ + channel * kVectors);
    });
  }

  template <int kKeys>
  [[gnu::noinline]] void score(int key, F32* out) const {
    const std::ptrdiff_t stride = task_.kv_stride;
    // Rows of one head are short and far apart, so no hardware prefetcher follows them.
    for (int r = key; r < key + kKeys; ++r) {
      for (int offset = 0; offset < task_.head_dim * 4; offset += kLineBytes) {
        prefetch(task_.k, (r + kMaxRows) * stride * 4 + offset);
        prefetch(task_.v, r * stride * 4 + offset);
      }
    }
    F32 sums[kKeys][kVectors] = {};
    accumulate(sums, task_.k + key * stride, stride, 1, queries_, task_.head_dim);
    for_each_sum<kKeys, kVectors>([&](int r, int v)
                                      GRAFT_LAMBDA { out[r * kVectors + v] = sums[r][v]; });
  }

  // Both depend only on a key's distance from a query, so one list serves every key of the span.
  void add_bias_and_mask(int first_key, int num_keys) {
    float addends[kWholeSpanKeys + kQueries];
    const int largest_distance = first_key + num_keys - 1 - first_query_;
    const int limit = task_.max_bias_distance;
    for (int i = 0; i < num_keys + kQueries; ++i) {
      const int distance = largest_distance - i;
      if (larger(distance, -distance) > task_.reach) {
        addends[i] = -kInfinity;
      } else if (task_.distance_bias != nullptr) {
        addends[i] = task_.distance_bias[limit + larger(-limit, smaller(limit, distance))] * kLog2E;
      } else {
        addends[i] = 0.0F;
      }
    }
    for (int key = 0; key < num_keys; ++key) {
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scores_[key * kVectors + v] += load<F32>(addends + num_keys - 1 - key + v * kLanes);
      }
    }
  }

  // Turns the scores into weights, and finds the factors by which the earlier spans' shrink.
  [[gnu::noinline]] void weigh(int num_keys) {
    F32* scores = scores_;
    F32 maxima[kVectors];
    F32 totals[kVectors];
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) maxima[v] = maxima_[v];
    for (int key = 0; key < num_keys; ++key) {
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) maxima[v] = larger(maxima[v], scores[key * kVectors + v]);
    }
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      factors_[v] = softmax_weight(maxima_[v] - maxima[v]);
      maxima_[v] = maxima[v];
      totals[v] = totals_[v] * factors_[v];
    }
    for (int key = 0; key < num_keys; ++key, scores += kVectors) {
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 weights = softmax_weight(scores[v] - maxima[v]);
        scores[v] = weights;
        totals[v] += weights;
      }
    }
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) totals_[v] = totals[v];
  }

  template <int kChannels>
  [[gnu::noinline]] void add_values(const float* values, int num_keys, F32* running) const {
    F32 sums[kChannels][kVectors];
    for_each_sum<kChannels, kVectors>(
        [&](int r, int v) GRAFT_LAMBDA { sums[r][v] = running[r * kVectors + v] * factors_[v]; });
    accumulate(sums, values, 1, task_.kv_stride, scores_, num_keys);
    for_each_sum<kChannels, kVectors>([&](int r, int v)
                                          GRAFT_LAMBDA { running[r * kVectors + v] = sums[r][v]; });
  }

  const WholeAttentionTask& task_;
  int first_query_;
  F32* queries_;
  F32* values_;  // weighted, and not yet divided by the totals
  F32* scores_;
  F32 maxima_[kVectors];
  F32 totals_[kVectors];
  F32 factors_[kVectors];
};

}  // namespace

void attend_whole(const WholeAttentionTask& task) {
  static_assert(kMaxVectors * kLanes <= kWholeBlockQueries);
  const int num_vectors = (task.end_query - task.first_query + kLanes - 1) / kLanes;
  for_each_token_tile<kMaxVectors>(num_vectors, [&](auto vectors, int first) {
    QueryBlock<vectors.value>(task, task.first_query + first * kLanes).run();
  });
}

}  // namespace graft::cpu::GRAFT_ISA
