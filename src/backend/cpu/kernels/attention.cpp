#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/tiles.h"

// Both products have the shape of a matmul tile. A row is one head of one token. For the scores a
// panel is a block's 16 keys; for the weighted values it is 16 channels.

namespace graft::cpu::GRAFT_ISA {
namespace {

static_assert(kKvBlockTokens == kPanelRows);

template <KvEncoding kEncoding>
struct Cache {
  static constexpr bool kHasScales = kEncoding != KvEncoding::kF16;
  static constexpr int kBytes = kHasScales ? 1 : 2;
  static constexpr float kFactor = kEncoding == KvEncoding::kE4M3 ? kE4M3Factor : 1.0F;

  GRAFT_INLINE static F32 read(const std::byte* source) {
    if constexpr (kEncoding == KvEncoding::kF16) return load_f16(source);
    if constexpr (kEncoding == KvEncoding::kE4M3) return load_scaled_e4m3(source);
    if constexpr (kEncoding == KvEncoding::kE5M2) return load_e5m2(source);
    return to_float(load_i8(source));
  }
};

// The keys [begin, end) of one span that some row of the task can see, counted from its start.
struct Span {
  const KvHeadLayout* layout;
  const std::byte* blocks[kSpanTokens / kKvBlockTokens];
  const std::byte* upcoming[kSpanTokens / kKvBlockTokens];  // the next span's, to prefetch
  int first_index;
  int begin;
  int end;

  [[nodiscard]] int first_block() const { return begin / kKvBlockTokens; }
  [[nodiscard]] int end_block() const { return (end + kKvBlockTokens - 1) / kKvBlockTokens; }

  // The scales of kLanes keys (`which` 0) or values (1).
  [[nodiscard]] GRAFT_INLINE F32 scales(int key, int which) const {
    const int index = which * kKvBlockTokens + key % kKvBlockTokens;
    return load<F32>(blocks[key / kKvBlockTokens] + layout->scales_offset + index * sizeof(float));
  }
};

// The softmax of each row over the spans so far.
struct Running {
  float* queries;  // [rows, padded_dim], scaled for exp2
  float* values;   // [rows, padded_dim], not yet divided by the sum
  float* maxima;
  float* sums;
};

// What a row's running values and a span's are multiplied by when they merge.
struct Merge {
  float old_factor;
  float new_factor;
};

using Scores = float[kSpanTokens];

// sums[r][v] += x[r][i] * vectors[v], the step that both products repeat.
template <class C, int kRows, int kVectors>
GRAFT_INLINE void accumulate(F32 (&sums)[kRows][kVectors], const float* x, std::ptrdiff_t x_stride,
                             const std::byte* const (&sources)[kVectors], std::ptrdiff_t offset) {
  F32 vectors[kVectors];
  GRAFT_UNROLL
  for (int v = 0; v < kVectors; ++v) vectors[v] = C::read(sources[v] + offset);
  GRAFT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const F32 factor = splat(x[r * x_stride]);
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(factor, vectors[v], sums[r][v]);
  }
}

template <class C, int kRows, int kPanels>
[[gnu::noinline]] void score_blocks(const Span& span, int block, const float* queries,
                                    Scores* scores) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kChannelBytes = kKvBlockTokens * C::kBytes;
  const KvHeadLayout& layout = *span.layout;
  const std::byte* keys[kVectors];
  GRAFT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    keys[v] = span.blocks[block + v / kPanelVectors] + v % kPanelVectors * kLanes * C::kBytes;
  }
  F32 sums[kRows][kVectors] = {};
  std::ptrdiff_t channel = 0;
  do {
    // The block's values come next, and are as many as its keys.
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; v += kPanelVectors) {
      prefetch(keys[v],
               static_cast<std::ptrdiff_t>(layout.values_offset) + channel * kChannelBytes);
    }
    accumulate<C>(sums, queries + channel, layout.padded_dim, keys, channel * kChannelBytes);
  } while (++channel < layout.head_dim);
  GRAFT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(scores[r] + block * kKvBlockTokens + v * kLanes, sums[r][v]);
    }
  }
}

// Turns a row's scores into weights, of which those outside [begin, end) are zero, and brings the
// row's maximum and sum up to date.
template <class C>
Merge weigh_row(const Span& span, int begin, int end, float* scores, float& maximum, float& sum) {
  const int first = span.first_block() * kKvBlockTokens;
  const int last = span.end_block() * kKvBlockTokens;
  const auto is_visible = [&](int key) {
    const I32 keys = lane_indexes() + key;
    return (keys >= begin) & (keys < end);
  };
  const bool sees_all = begin <= first && end >= last;
  F32 best = splat(-kInfinity);
  for (int key = first; key < last; key += kLanes) {
    F32 score = load<F32>(scores + key);
    if constexpr (C::kHasScales) score *= span.scales(key, 0);
    if (!sees_all) score = is_visible(key) ? score : splat(-kInfinity);
    store(scores + key, score);
    best = larger(best, score);
  }
  const bool sees_none = larger(begin, span.begin) >= smaller(end, span.end);
  const float span_maximum = sees_none ? 0.0F : fold<float>(best, kLarger);

  F32 total{};
  for (int key = first; key < last; key += kLanes) {
    F32 weight = exp2(load<F32>(scores + key) - span_maximum);
    total += weight;
    if constexpr (C::kHasScales) weight = is_visible(key) ? weight * span.scales(key, 1) : F32{};
    store(scores + key, weight);
  }
  if (sees_none) return {1.0F, 0.0F};

  const float new_maximum = larger(maximum, span_maximum);
  const F32 factors =
      exp2(lane_indexes() == 0 ? splat(maximum - new_maximum) : splat(span_maximum - new_maximum));
  maximum = new_maximum;
  sum = sum * factors[0] + fold<float>(total, kAdd) * factors[1];
  return {factors[0], factors[1]};
}

template <class C, int kRows, int kPanels>
[[gnu::noinline]] void add_values(const Span& span, int channel, const Scores* weights,
                                  const Merge* merges, float* running) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const KvHeadLayout& layout = *span.layout;
  const std::ptrdiff_t token_bytes = std::ptrdiff_t{layout.padded_dim} * C::kBytes;
  F32 sums[kRows][kVectors] = {};
  for (int key = span.begin; key < span.end;) {
    const std::byte* values[kVectors];
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = span.blocks[key / kKvBlockTokens] + layout.values_offset +
                  (channel + v * kLanes) * C::kBytes;
    }
    const int end = smaller(span.end, (key / kKvBlockTokens + 1) * kKvBlockTokens);
    std::ptrdiff_t offset = key % kKvBlockTokens * token_bytes;
    const std::byte* upcoming = span.upcoming[key / kKvBlockTokens] + channel * C::kBytes;
    do {
      GRAFT_UNROLL
      for (int line = 0; line < kVectors * kLanes * C::kBytes; line += kLineBytes) {
        prefetch(upcoming, offset + line);
      }
      accumulate<C>(sums, weights[0] + key, kSpanTokens, values, offset);
      offset += token_bytes;
    } while (++key < end);
  }
  GRAFT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* out = running + r * layout.padded_dim + channel + v * kLanes;
      store(out, multiply_add(sums[r][v], splat(merges[r].new_factor),
                              load<F32>(out) * merges[r].old_factor));
    }
  }
}

template <class C, int kRows>
void attend_span(const AttentionTask& task, const Span& span, const Running& running, int row) {
  constexpr int kPanels = panels_for(kRows, kMaxTilePanels);
  const int dim = span.layout->padded_dim;
  alignas(kLineBytes) Scores scores[kRows];
  int block = span.first_block();
  for (; block + kPanels <= span.end_block(); block += kPanels) {
    score_blocks<C, kRows, kPanels>(span, block, running.queries + row * dim, scores);
  }
  for (; block < span.end_block(); ++block) {
    score_blocks<C, kRows, 1>(span, block, running.queries + row * dim, scores);
  }

  Merge merges[kRows];
  for (int r = 0; r < kRows; ++r) {
    const int token = (row + r) / task.num_heads;
    merges[r] = weigh_row<C>(span, task.begins[token] - span.first_index,
                             task.ends[token] - span.first_index, scores[r],
                             running.maxima[row + r], running.sums[row + r]);
  }

  int channel = 0;
  for (; channel + kPanels * kPanelRows <= dim; channel += kPanels * kPanelRows) {
    add_values<C, kRows, kPanels>(span, channel, scores, merges, running.values + row * dim);
  }
  for (; channel < dim; channel += kPanelRows) {
    add_values<C, kRows, 1>(span, channel, scores, merges, running.values + row * dim);
  }
}

template <class C>
void attend_with(const AttentionTask& task) {
  const KvHeadLayout& layout = *task.layout;
  const int dim = layout.padded_dim;
  const int rows = task.num_tokens * task.num_heads;
  const Running running{task.scratch, task.scratch + rows * dim, task.scratch + 2 * rows * dim,
                        task.scratch + 2 * rows * dim + rows};
  const auto offset_of = [&](int row) {
    return row / task.num_heads * task.token_stride + row % task.num_heads * layout.head_dim;
  };
  const float query_factor = task.scale * kLog2E * C::kFactor;
  for (int row = 0; row < rows; ++row) {
    const float* q = task.q + offset_of(row);
    for (int i = 0; i < layout.head_dim; ++i) running.queries[row * dim + i] = q[i] * query_factor;
    for (int i = 0; i < dim; ++i) running.values[row * dim + i] = 0.0F;
    running.maxima[row] = -kInfinity;
    running.sums[row] = 0.0F;
  }

  const auto block_of = [&](int index) {
    const std::size_t id = task.block_table[index / kKvBlockTokens];
    return task.cache + id / kBandBlocks * layout.band_bytes + id % kBandBlocks * layout.size_bytes;
  };
  const int begin = task.begins[0];
  const int end = task.ends[task.num_tokens - 1];
  for (int first = begin / kSpanTokens * kSpanTokens; first < end; first += kSpanTokens) {
    Span span{&layout, {}, {}, first, larger(0, begin - first), smaller(kSpanTokens, end - first)};
    for (int block = span.first_block(); block < span.end_block(); ++block) {
      const int index = first + block * kKvBlockTokens;
      span.blocks[block] = block_of(index);
      span.upcoming[block] = block_of(smaller(index + kSpanTokens, end - 1));
    }
    for_each_token_tile<kMaxTileTokens>(
        rows, [&](auto count, int row) { attend_span<C, count.value>(task, span, running, row); });
  }

  for (int row = 0; row < rows; ++row) {
    float* out = task.out + offset_of(row);
    const float factor = C::kFactor / running.sums[row];
    for (int i = 0; i < layout.head_dim; ++i) out[i] = running.values[row * dim + i] * factor;
  }
}

}  // namespace

void attend(const AttentionTask& task) {
  switch (task.layout->encoding) {
    case KvEncoding::kF16:
      return attend_with<Cache<KvEncoding::kF16>>(task);
    case KvEncoding::kE4M3:
      return attend_with<Cache<KvEncoding::kE4M3>>(task);
    case KvEncoding::kE5M2:
      return attend_with<Cache<KvEncoding::kE5M2>>(task);
    case KvEncoding::kInt8:
      return attend_with<Cache<KvEncoding::kInt8>>(task);
  }
}

}  // namespace graft::cpu::GRAFT_ISA
