#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"
#include "backend/cpu/kernels/tiles.h"

// Both matmuls, Q K^T and P V, are tiled like a linear layer's. A row is one head of one token. In
// Q K^T a panel is a cache block's 16 keys; in P V it is 16 channels.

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

// One span of kSpanTokens keys. [begin, end), relative to the span's start, are the keys that at
// least one row of the task can see.
struct Span {
  const KvHeadLayout* layout;
  const std::byte* blocks[kSpanTokens / kKvBlockTokens];
  const std::byte* values[kSpanTokens / kKvBlockTokens];
  const std::byte* upcoming[kSpanTokens / kKvBlockTokens];  // the next span's, to prefetch
  int first_index;
  int begin;
  int end;

  [[nodiscard]] int first_block() const { return begin / kKvBlockTokens; }
  [[nodiscard]] int end_block() const { return (end + kKvBlockTokens - 1) / kKvBlockTokens; }

  [[nodiscard]] int first_key() const { return first_block() * kKvBlockTokens; }
  [[nodiscard]] int end_key() const { return end_block() * kKvBlockTokens; }

  // The scales of kLanes keys (`which` 0) or values (1).
  [[nodiscard]] GRAFT_INLINE F32 scales(int key, int which) const {
    const int index = which * kKvBlockTokens + key % kKvBlockTokens;
    return load<F32>(blocks[key / kKvBlockTokens] + layout->scales_offset + index * sizeof(float));
  }
};

// The online-softmax state of some rows over some spans, in padded_dim + 2 floats per row.
struct Softmax {
  float* values;  // [rows, padded_dim], not yet divided by the sum
  float* maxima;
  float* sums;

  Softmax(float* memory, int rows, int dim)
      : values(memory), maxima(values + rows * dim), sums(maxima + rows) {}

  void clear(int rows, int dim) const {
    for (int i = 0; i < rows * dim; ++i) values[i] = 0.0F;
    for (int row = 0; row < rows; ++row) maxima[row] = -kInfinity;
    for (int row = 0; row < rows; ++row) sums[row] = 0.0F;
  }
};

// The factors that rescale a row's running values and a new span's values when the two are merged.
struct Merge {
  float old_factor;
  float new_factor;

  [[nodiscard]] GRAFT_INLINE F32 operator()(F32 old_values, F32 new_values) const {
    return multiply_add(new_values, splat(new_factor), old_values * old_factor);
  }
};

// Merges a span's maximum and sum into a row's running ones. span_sum == 0 means that the row sees
// no key of the span.
GRAFT_INLINE Merge merge_span(float span_maximum, float span_sum, float& maximum, float& sum) {
  if (span_sum == 0.0F) return {1.0F, 0.0F};
  const float new_maximum = larger(maximum, span_maximum);
  const F32 factors =
      exp2(lane_indexes() == 0 ? splat(maximum - new_maximum) : splat(span_maximum - new_maximum));
  maximum = new_maximum;
  sum = sum * factors[0] + span_sum * factors[1];
  return {factors[0], factors[1]};
}

using Scores = float[kSpanTokens];

// sums[r][v] += x[r][i] * vectors[v], the inner step of both matmuls.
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
    // Prefetch the block's values, which are read next and are the same size as its keys.
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; v += kPanelVectors) {
      prefetch(keys[v],
               static_cast<std::ptrdiff_t>(layout.values_offset) + channel * kChannelBytes);
    }
    accumulate<C>(sums, queries + channel, layout.padded_key_dim, keys, channel * kChannelBytes);
  } while (++channel < layout.head_dim);
  GRAFT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(scores[r] + block * kKvBlockTokens + v * kLanes, sums[r][v]);
    }
  }
}

// The keys [begin, end) that a row sees, counted from a span's start.
struct VisibleKeys {
  int begin;
  int end;

  [[nodiscard]] GRAFT_INLINE I32 has(int key) const {
    const I32 keys = lane_indexes() + key;
    return (keys >= begin) & (keys < end);
  }
};

// cap * tanh(score / cap). An infinite score, from a key that overflowed the cache, becomes NaN.
GRAFT_INLINE F32 cap_scores(F32 scores, float cap) {
  const F32 power = exp2(smaller(scores * (2 * kLog2E / cap), splat(80.0F)));
  return multiply_add(scores, F32{}, (power - 1.0F) / (power + 1.0F) * cap);
}

// Applies the key scales and the cap, unless that is 0, to a row's scores. Then masks the keys that
// the row cannot see, and returns the largest score.
template <class C>
GRAFT_INLINE float mask_row(const Span& span, VisibleKeys sight, float cap, float* scores) {
  const bool sees_all = sight.begin <= span.first_key() && sight.end >= span.end_key();
  F32 best = splat(-kInfinity);
  for (int key = span.first_key(), end = span.end_key(); key < end; key += kLanes) {
    F32 score = load<F32>(scores + key);
    if constexpr (C::kHasScales) score *= span.scales(key, 0);
    if (cap != 0.0F) score = cap_scores(score, cap);
    if (!sees_all) score = sight.has(key) ? score : splat(-kInfinity);
    if (C::kHasScales || cap != 0.0F || !sees_all) store(scores + key, score);
    best = larger(best, score);
  }
  const bool sees_none = larger(sight.begin, span.begin) >= smaller(sight.end, span.end);
  return sees_none ? 0.0F : fold<float>(best, kLarger);
}

// Turns a row's masked scores into weights, and returns their sum.
template <class C>
GRAFT_INLINE float weigh_row(const Span& span, VisibleKeys sight, float maximum, float* scores) {
  RowSum sum;
  for (int key = span.first_key(), end = span.end_key(); key < end; key += kLanes) {
    F32 weight = exp2(load<F32>(scores + key) - maximum);
    sum.add(weight);
    if constexpr (C::kHasScales) weight = sight.has(key) ? weight * span.scales(key, 1) : F32{};
    store(scores + key, weight);
  }
  return sum.total();
}

// Each stage is a long dependency chain, so it runs for all rows before the next stage starts,
// which lets the CPU overlap the chains.
template <class C>
[[gnu::noinline]] void weigh_rows(const AttentionTask& task, const Span& span,
                                  const Softmax& running, int row, int count, Scores* scores,
                                  Merge* merges) {
  VisibleKeys sights[kMaxTileTokens];
  float maxima[kMaxTileTokens];
  float sums[kMaxTileTokens];
  int token = row / task.num_heads;
  for (int r = 0; r < count; ++r) {
    if (row + r == (token + 1) * task.num_heads) ++token;
    sights[r] = {task.begins[token] - span.first_index, task.ends[token] - span.first_index};
    maxima[r] = mask_row<C>(span, sights[r], task.score_cap * kLog2E, scores[r]);
  }
  for (int r = 0; r < count; ++r) sums[r] = weigh_row<C>(span, sights[r], maxima[r], scores[r]);
  for (int r = 0; r < count; ++r) {
    merges[r] = merge_span(maxima[r], sums[r], running.maxima[row + r], running.sums[row + r]);
  }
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
      values[v] = span.values[key / kKvBlockTokens] + (channel + v * kLanes) * C::kBytes;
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
      store(out, merges[r](load<F32>(out), sums[r][v]));
    }
  }
}

template <class C, int kRows>
void attend_span(const AttentionTask& task, const Span& span, const Softmax& running, int row) {
  constexpr int kPanels = panels_for(kRows, kMaxTilePanels);
  const int dim = span.layout->padded_dim;
  const float* queries = task.scratch + row * span.layout->padded_key_dim;
  alignas(kLineBytes) Scores scores[kRows];
  int block = span.first_block();
  for (; block + kPanels <= span.end_block(); block += kPanels) {
    score_blocks<C, kRows, kPanels>(span, block, queries, scores);
  }
  for (; block < span.end_block(); ++block) {
    score_blocks<C, kRows, 1>(span, block, queries, scores);
  }

  Merge merges[kRows];
  weigh_rows<C>(task, span, running, row, kRows, scores, merges);

  int channel = 0;
  for (; channel + kPanels * kPanelRows <= dim; channel += kPanels * kPanelRows) {
    add_values<C, kRows, kPanels>(span, channel, scores, merges, running.values + row * dim);
  }
  for (; channel < dim; channel += kPanelRows) {
    add_values<C, kRows, 1>(span, channel, scores, merges, running.values + row * dim);
  }
}

// Calls work(row, its index among the heads of q, out and sinks) for each row.
template <class Work>
GRAFT_INLINE void for_each_row(const AttentionTask& task, const Work& work) {
  for (int token = 0, row = 0; token < task.num_tokens; ++token) {
    for (int head = 0; head < task.num_heads; ++head) {
      work(row++, token * task.token_stride + head);
    }
  }
}

Span span_of(const AttentionTask& task, int number) {
  const KvHeadLayout& layout = *task.layout;
  const auto block_of = [&](int index) {
    const std::size_t id = task.block_table[index / kKvBlockTokens];
    return task.cache + id / kBandBlocks * layout.band_bytes + id % kBandBlocks * layout.size_bytes;
  };
  const int begin = task.begins[0];
  const int end = task.ends[task.num_tokens - 1];
  const int first = (begin / kSpanTokens + number) * kSpanTokens;
  Span span{
      &layout, {}, {}, {}, first, larger(0, begin - first), smaller(kSpanTokens, end - first)};
  for (int block = span.first_block(); block < span.end_block(); ++block) {
    const int index = first + block * kKvBlockTokens;
    span.blocks[block] = block_of(index);
    span.values[block] = span.blocks[block] + layout.values_offset;
    span.upcoming[block] = block_of(smaller(index + kSpanTokens, end - 1));
  }
  return span;
}

// Transposes 8 x 8 elements, in three rounds that each interleave rows i and i + 4.
template <class Element>
GRAFT_INLINE void transpose_square(const std::byte* in, std::ptrdiff_t in_stride, std::byte* out,
                                   std::ptrdiff_t out_stride) {
  using Row [[gnu::vector_size(8 * sizeof(Element))]] = Element;
  Row rounds[4][8];
  GRAFT_UNROLL
  for (int i = 0; i < 8; ++i) rounds[0][i] = load<Row>(in + i * in_stride * sizeof(Element));
  GRAFT_UNROLL
  for (int round = 0; round < 3; ++round) {
    GRAFT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Row a = rounds[round][i];
      const Row b = rounds[round][i + 4];
      rounds[round + 1][2 * i] = Row{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
      rounds[round + 1][2 * i + 1] = Row{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
    }
  }
  GRAFT_UNROLL
  for (int i = 0; i < 8; ++i) store(out + i * out_stride * sizeof(Element), rounds[3][i]);
}

// Copies a latent cache's values out of the span's keys, into the layout that add_values() reads.
template <class Element>
[[gnu::noinline]] void extract_values(Span& span, std::byte* scratch) {
  const std::ptrdiff_t dim = span.layout->padded_dim;
  for (int block = span.first_block(); block < span.end_block(); ++block) {
    const std::byte* keys = span.blocks[block];
    std::byte* values = scratch + block * kKvBlockTokens * dim * sizeof(Element);
    for (std::ptrdiff_t token = 0; token < kKvBlockTokens; token += 8) {
      for (std::ptrdiff_t channel = 0; channel < dim; channel += 8) {
        transpose_square<Element>(keys + (channel * kKvBlockTokens + token) * sizeof(Element),
                                  kKvBlockTokens,
                                  values + (token * dim + channel) * sizeof(Element), dim);
      }
    }
    span.values[block] = values;
  }
}

void merge_partial(const Softmax& partial, const Softmax& running, int rows, int dim) {
  for (int row = 0; row < rows; ++row) {
    const Merge merge =
        merge_span(partial.maxima[row], partial.sums[row], running.maxima[row], running.sums[row]);
    for (int i = row * dim; i < (row + 1) * dim; i += kLanes) {
      store(running.values + i,
            merge(load<F32>(running.values + i), load<F32>(partial.values + i)));
    }
  }
}

// task.scratch holds the queries, prescaled for exp2, followed by the running softmax.
template <class C>
void attend_with(const AttentionTask& task) {
  using Part = AttentionTask::Part;
  const int head_dim = task.layout->head_dim;
  const int value_dim = task.layout->value_dim;
  const int key_dim = task.layout->padded_key_dim;
  const int dim = task.layout->padded_dim;
  const int rows = task.num_tokens * task.num_heads;
  const float query_factor = task.scale * kLog2E * C::kFactor;
  for_each_row(task, [&](int row, std::ptrdiff_t index) {
    for_each_piece(head_dim, [&](Piece piece) {
      piece.write(task.scratch + row * key_dim,
                  piece.read(task.q + index * head_dim) * query_factor);
    });
  });
  const Softmax running(task.scratch + rows * key_dim, rows, dim);
  running.clear(rows, dim);

  for (int number = task.first_span; number < task.first_span + task.num_spans; ++number) {
    Softmax target = running;
    if (task.part != Part::kWhole) {
      target = Softmax(task.partials + std::ptrdiff_t{number} * rows * (dim + 2), rows, dim);
    }
    if (task.part == Part::kMerge) {
      merge_partial(target, running, rows, dim);
      continue;
    }
    // Merging a span into a cleared state is exact, so partials give the same bits as kWhole.
    if (task.part == Part::kSpans) target.clear(rows, dim);
    Span span = span_of(task, number);
    if (task.latent_values != nullptr) {
      (C::kBytes == 1 ? extract_values<std::uint8_t>
                      : extract_values<std::uint16_t>)(span, task.latent_values);
    }
    for_each_token_tile<kMaxTileTokens>(
        rows, [&](auto count, int row) { attend_span<C, count.value>(task, span, target, row); });
  }
  if (task.part == Part::kSpans) return;

  for_each_row(task, [&](int row, std::ptrdiff_t index) {
    float sum = running.sums[row];
    if (task.sinks != nullptr)
      sum += exp2(splat(task.sinks[index] * kLog2E - running.maxima[row]))[0];
    const float factor = C::kFactor / sum;
    for_each_piece(value_dim, [&](Piece piece) {
      piece.write(task.out + index * value_dim, piece.read(running.values + row * dim) * factor);
    });
  });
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
