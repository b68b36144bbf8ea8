#include <climits>

#include "backend/cuda/kernels/kv_pipeline.cuh"
#include "backend/cuda/kernels/overlap.cuh"

// Attention on tensor cores. The same kernel serves prefill, decode and draft verification.
//
// Order:    online softmax runs over the tiles of a span, and spans are merged from first to last.
//           Tile and span boundaries depend only on key positions. A tile or span that is fully
//           masked for a row can change only the sign of a zero, which normalize() clears. So a
//           row's result is bit-identical for any batch and any split of spans over thread blocks.
// Accuracy: queries, keys, values and softmax weights are FP16, and all sums are float32.
// Scores are multiplied by log2(e), so the softmax uses exp2 in place of exp.

namespace graft::cuda {
namespace {

constexpr float kLog2E = 1.4426950408889634F;

GRAFT_DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The shift to subtract from scores before exp2: their maximum, or 0 if all are masked, because
// -inf - -inf is NaN.
GRAFT_DEVICE float shift_for(float largest) { return largest == -infinity() ? 0.0F : largest; }

// tanh(x), given 2 * log2(e) * x. The tanh.approx instruction errs by 2^-11, which a cap
// multiplies.
GRAFT_DEVICE float tanh_of_exponent(float exponent) {
  return 1.0F - __fdividef(2.0F, power_of_two(exponent) + 1.0F);
}

// Combines the values of kLanes neighbouring lanes.
template <int kLanes, class T, class Combine>
GRAFT_DEVICE T reduce_neighbours(T value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The rescaling factors that merge the weighted value sums of two key ranges.
struct Blend {
  float earlier;
  float later;

  GRAFT_DEVICE float operator()(float earlier_sum, float later_sum) const {
    return fmaf(earlier_sum, earlier, later_sum * later);
  }
};

// The online softmax state of one row over a range of keys.
struct Softmax {
  float largest = -infinity();
  float total = 0.0F;  // the sum of 2^(score - largest)

  GRAFT_DEVICE Blend append(const Softmax& later) {
    const float both = fmaxf(largest, later.largest);
    const Blend blend{power_of_two(largest - shift_for(both)),
                      power_of_two(later.largest - shift_for(both))};
    largest = both;
    total = blend(total, later.total);
    return blend;
  }
};

// sum * factor. Adding +0 makes the result +0 when `sum` is -0.
GRAFT_DEVICE float normalize(float sum, float factor) { return fmaf(sum, factor, 0.0F); }

// A thread block's task and KV head, with the addresses of the task's rows.
struct Assignment {
  const TiledAttentionArgs& args;
  AttentionTask task;
  int head;

  [[nodiscard]] GRAFT_DEVICE int head_dim() const { return args.common.cache.head_dim; }
  [[nodiscard]] GRAFT_DEVICE int value_dim() const { return args.common.cache.value_dim(); }
  [[nodiscard]] GRAFT_DEVICE int token_of(int row) const {
    return (task.first_row + row) / args.common.group_size;
  }
  [[nodiscard]] GRAFT_DEVICE int query_head_of(int row) const {
    return head * args.common.group_size + (task.first_row + row) % args.common.group_size;
  }
  // The row's index among all of the op's tokens and query heads.
  [[nodiscard]] GRAFT_DEVICE int index_of(int row) const {
    const int other_heads = token_of(row) * (args.common.cache.num_heads - 1) + head;
    return other_heads * args.common.group_size + task.first_row + row;
  }
  [[nodiscard]] GRAFT_DEVICE const float* query(int row) const {
    return args.common.q + std::int64_t{index_of(row)} * head_dim();
  }
  [[nodiscard]] GRAFT_DEVICE float* out(int row) const {
    return args.common.out + std::int64_t{index_of(row)} * value_dim();
  }
  // One over the softmax's denominator, given the row's state over all of its keys.
  [[nodiscard]] GRAFT_DEVICE float final_factor(int row, const Softmax& all) const {
    const float* sinks = args.common.sinks;
    if (sinks == nullptr) return 1 / all.total;
    return 1 / (all.total + power_of_two(sinks[index_of(row)] * kLog2E - all.largest));
  }
  [[nodiscard]] GRAFT_DEVICE float* partial(int part, int row) const {
    const int index = (head * task.num_parts + part) * task.num_rows + row;
    return args.partials + task.first_partial + index * partial_floats(value_dim());
  }
};

// Rounds each query to FP16, scaled by the power of two that brings its largest magnitude into
// [2^13, 2^14). factors[row] converts the dot product of the scaled query and a key into a score,
// and is NaN if the query is not finite. Rows that pad the last warp are zeros.
template <int kDim>
GRAFT_DEVICE void load_queries(const Assignment& work, std::byte* queries, float* factors) {
  constexpr int kLanes = kAttentionThreads / kWarpRows;
  constexpr int kRowBytes = AttentionTiling{kDim}.row_bytes();
  const int lane = threadIdx.x % kLanes;
#pragma unroll 1
  for (int first = 0; first < work.task.num_rows; first += kWarpRows) {
    const int row = first + threadIdx.x / kLanes;
    const float* query = work.query(row) + lane;
    const int num_channels = row < work.task.num_rows ? work.head_dim() : 0;
    float values[kDim / kLanes];
    int largest = 0;
#pragma unroll
    for (int i = 0; i < kDim / kLanes; ++i) {
      values[i] = i * kLanes < num_channels ? query[i * kLanes] : 0.0F;
      largest = max(largest, __float_as_int(values[i]) & 0x7FFFFFFF);
    }
    largest = reduce_neighbours<kLanes>(largest, [](int a, int b) { return max(a, b); });
    const int exponent = max(largest >> 23, 14);  // with its bias of 127
    const float up = __int_as_float((2 * 127 + 13 - exponent) << 23);
    const float down = exponent == 255 ? not_a_number() : __int_as_float((exponent - 13) << 23);
    auto* halves = reinterpret_cast<std::uint16_t*>(queries + row * kRowBytes) + lane;
#pragma unroll
    for (int i = 0; i < kDim / kLanes; ++i) halves[i * kLanes] = to_half(values[i] * up);
    if (lane == 0) factors[row] = work.args.common.scale * kLog2E * down;
  }
}

// The attention state of a warp's 16 rows, in mma's accumulator layout. A lane holds rows lane / 4
// (r = 0) and lane / 4 + 8 (r = 1), and two adjacent columns of every 8. Entries 2 * r and 2 * r +
// 1 of a fragment belong to row r.
template <int kDim>
class WarpRows {
 public:
  struct Weights {
    Half2 fragments[AttentionTiling{kDim}.tile_keys() / 16][4];
  };

  GRAFT_DEVICE explicit WarpRows(const Assignment& work) : work_(work) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row(r) >= work.task.num_rows) continue;
      const KeyRange& visible = work.args.common.visible[work.token_of(row(r))];
      begins_[r] = visible.begin;
      ends_[r] = visible.end;
    }
  }

  [[nodiscard]] GRAFT_DEVICE bool exist() const { return first_row() < work_.task.num_rows; }

  GRAFT_DEVICE void start_span() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      span_[r] = {};
      for_row(sums_, r, [](float& sum, int) { sum = 0.0F; });
    }
  }

  // Scores a tile of keys, updates the online softmax, and returns the tile's softmax weights.
  GRAFT_DEVICE Weights weigh_keys(std::uint32_t queries, const float* factors, std::uint32_t keys,
                                  int first_key) {
    float scores[kKeys / 8][4] = {};
    multiply_keys(queries, keys, scores);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = factors[row(r)];
      for_row(scores, r, [&](float& score, int) { score *= factor; });
      if (const float cap = work_.args.common.score_cap; cap != 0.0F) {
        const float to_exponent = __fdividef(2.0F, cap);
        for_row(scores, r, [&](float& score, int) {
          score = cap * kLog2E * tanh_of_exponent(score * to_exponent);
        });
      }
      if (work_.args.common.bias.values != nullptr) add_distance_bias(scores, r, first_key);
      if (first_key < begins_[r] || first_key + kKeys > ends_[r]) {
        const int begin = begins_[r] - first_key - first_column();
        const int end = ends_[r] - first_key - first_column();
        for_row(scores, r, [&](float& score, int column) {
          score = begin <= column && column < end ? score : -infinity();
        });
      }
      update_softmax(scores, r);
    }
    Weights weights;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      weights.fragments[i / 2][i % 2 * 2] = to_half2(scores[i][0], scores[i][1]);
      weights.fragments[i / 2][i % 2 * 2 + 1] = to_half2(scores[i][2], scores[i][3]);
    }
    return weights;
  }

  GRAFT_DEVICE void add_values(const Weights& weights, std::uint32_t values) {
    values += lane() % 16 * kRowBytes + lane() / 16 * 16 + first_channel() * 2;
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int i = 0; i < kChannels / 16; ++i) {
        Half2 b[4];
        load_matrices_transposed(b, values + step * 16 * kRowBytes + i * 32);
        mma(sums_[2 * i], weights.fragments[step], b[0], b[1]);
        mma(sums_[2 * i + 1], weights.fragments[step], b[2], b[3]);
      }
    }
  }

  // Merges the current span into the task's earlier spans. To save registers, the merged sums are
  // kept in global memory, in the task's output or partial result.
  GRAFT_DEVICE void end_span(bool is_first, bool is_last) {
    const AttentionTask& task = work_.task;
    const bool is_whole = task.num_parts == 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      span_[r].total = reduce_neighbours<4>(span_[r].total, [](float a, float b) { return a + b; });
      const Blend blend = merged_[r].append(span_[r]);
      if (row(r) < task.num_rows) {
        float* result = is_whole ? work_.out(row(r)) : work_.partial(task.part, row(r));
        merge_sums(r, result, is_first, blend,
                   is_whole && is_last ? work_.final_factor(row(r), merged_[r]) : 1.0F);
        if (!is_whole && first_channel() + first_column() == 0) {
          *reinterpret_cast<float2*>(result + work_.value_dim()) = {merged_[r].largest,
                                                                    merged_[r].total};
        }
      }
    }
  }

 private:
  static constexpr int kKeys = AttentionTiling{kDim}.tile_keys();
  static constexpr int kRowBytes = AttentionTiling{kDim}.row_bytes();
  static constexpr int kWarpsPerRow = AttentionTiling{kDim}.warps_per_row();
  static constexpr int kChannels = AttentionTiling{kDim}.value_dim() / kWarpsPerRow;

  static GRAFT_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static GRAFT_DEVICE int first_row() { return threadIdx.x / kWarpSize / kWarpsPerRow * kWarpRows; }
  static GRAFT_DEVICE int first_channel() {
    return threadIdx.x / kWarpSize % kWarpsPerRow * kChannels;
  }
  static GRAFT_DEVICE int row(int r) { return first_row() + lane() / 4 + 8 * r; }
  static GRAFT_DEVICE int first_column() { return lane() % 4 * 2; }

  // Calls visit(entry, column) for this lane's entries of a row. Columns count from first_column().
  template <int kCount, class Visit>
  static GRAFT_DEVICE void for_row(float (&fragments)[kCount][4], int r, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      visit(fragments[i][2 * r], 8 * i);
      visit(fragments[i][2 * r + 1], 8 * i + 1);
    }
  }

  static GRAFT_DEVICE void multiply_keys(std::uint32_t queries, std::uint32_t keys,
                                         float (&products)[kKeys / 8][4]) {
    queries += (first_row() + lane() % 16) * kRowBytes + lane() / 16 * 16;
    keys += (lane() / 16 * 8 + lane() % 8) * kRowBytes + lane() / 8 % 2 * 16;
#pragma unroll 8
    for (int step = 0; step < kDim / 16; ++step) {
      Half2 a[4];
      load_matrices(a, queries + step * 32);
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        Half2 b[4];
        load_matrices(b, keys + i * 16 * kRowBytes + step * 32);
        mma(products[2 * i], a, b[0], b[1]);
        mma(products[2 * i + 1], a, b[2], b[3]);
      }
    }
  }

  GRAFT_DEVICE void add_distance_bias(float (&scores)[kKeys / 8][4], int r, int first_key) const {
    if (row(r) >= work_.task.num_rows) return;
    const DistanceBias& bias = work_.args.common.bias;
    const int head = work_.query_head_of(row(r));
    const int distance = first_key + first_column() - bias.query_indexes[work_.token_of(row(r))];
    for_row(scores, r, [&](float& score, int column) {
      score = fmaf(bias.of(head, distance + column), kLog2E, score);
    });
  }

  // Replaces a row's scores with softmax weights. Each lane totals only its own columns, and
  // end_span() sums across lanes.
  GRAFT_DEVICE void update_softmax(float (&scores)[kKeys / 8][4], int r) {
    float largest = span_[r].largest;
    for_row(scores, r, [&](float score, int) { largest = fmaxf(largest, score); });
    largest = reduce_neighbours<4>(largest, [](float a, float b) { return fmaxf(a, b); });
    const float shift = shift_for(largest);
    const float decay = power_of_two(span_[r].largest - shift);
    float total = span_[r].total * decay;
    for_row(scores, r, [&](float& score, int) {
      score = power_of_two(score - shift);
      total += score;
    });
    for_row(sums_, r, [&](float& sum, int) { sum *= decay; });
    span_[r] = {largest, total};
  }

  GRAFT_DEVICE void merge_sums(int r, float* result, bool is_first, Blend blend, float factor) {
    auto* pairs = reinterpret_cast<float2*>(result + first_channel() + first_column());
    const int count = (work_.value_dim() - first_channel()) / 8;
    const int num_earlier = is_first ? 0 : count;
    // Loads are batched so that their latencies overlap.
    constexpr int kBatch = kChannels % 64 == 0 ? 8 : 4;
#pragma unroll
    for (int first = 0; first < kChannels / 8; first += kBatch) {
      float2 earlier[kBatch];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        earlier[i - first] = i < num_earlier ? pairs[4 * i] : float2{};
      }
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const float2 pair = {normalize(blend(earlier[i - first].x, sums_[i][2 * r]), factor),
                             normalize(blend(earlier[i - first].y, sums_[i][2 * r + 1]), factor)};
        if (i < count) pairs[4 * i] = pair;
      }
    }
  }

  const Assignment& work_;
  int begins_[2] = {0, 0};  // of the visible keys
  int ends_[2] = {INT_MAX, INT_MAX};
  Softmax span_[2];
  Softmax merged_[2];
  float sums_[kChannels / 8][4];
};

// Merges the results of all parts, with the arithmetic of WarpRows::end_span. A thread takes four
// channels of a row.
GRAFT_DEVICE void merge_parts(const Assignment& work) {
  constexpr int kBatch = 8;  // parts whose loads are in flight together
  const int num_quads = work.value_dim() / 4;
#pragma unroll 1
  for (int index = threadIdx.x; index < work.task.num_rows * num_quads;
       index += kAttentionThreads) {
    const int row = index / num_quads;
    const int quad = index % num_quads;
    Softmax merged;
    float4 sums{};
#pragma unroll 1
    for (int first = 0; first < work.task.num_parts; first += kBatch) {
      float4 part_sums[kBatch];
      float2 softmaxes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* partial = work.partial(min(first + i, work.task.num_parts - 1), row);
        part_sums[i] = __ldcg(reinterpret_cast<const float4*>(partial) + quad);
        softmaxes[i] = __ldcg(reinterpret_cast<const float2*>(partial + work.value_dim()));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool exists = first + i < work.task.num_parts;
        const Blend blend =
            merged.append(exists ? Softmax{softmaxes[i].x, softmaxes[i].y} : Softmax{});
        sums = {blend(sums.x, part_sums[i].x), blend(sums.y, part_sums[i].y),
                blend(sums.z, part_sums[i].z), blend(sums.w, part_sums[i].w)};
      }
    }
    const float factor = work.final_factor(row, merged);
    reinterpret_cast<float4*>(work.out(row))[quad] = {
        normalize(sums.x, factor), normalize(sums.y, factor), normalize(sums.z, factor),
        normalize(sums.w, factor)};
  }
}

template <int kDim>
GRAFT_DEVICE void attend(const TiledAttentionArgs& args) {
  extern __shared__ __align__(16) std::byte attention_shared[];
  constexpr AttentionTiling kTiling{kDim};
  allow_next_kernel();
  const CacheView& cache = args.common.cache;
  const Assignment work{args, args.tasks[blockIdx.x / cache.num_heads],
                        static_cast<int>(blockIdx.x % cache.num_heads)};
  const AttentionTask& task = work.task;
  if (task.num_rows == 0) return;
  WarpRows<kDim> rows(work);
  wait_for_earlier_kernels();

  KvPipeline<kDim> pipeline(cache, work.head, task.keys, args.num_stages, attention_shared);
  auto* factors = reinterpret_cast<float*>(attention_shared);
  std::byte* queries = attention_shared + kTiling.queries_offset(args.num_stages);
  load_queries<kDim>(work, queries, factors);  // the barrier in next() makes these stores visible

#pragma unroll 1
  for (int first = pipeline.first_key(); first < task.keys.end;) {
    const bool is_first_span = first <= task.keys.begin;
    const int span_end = min(task.keys.end, (first / kSpanKeys + 1) * kSpanKeys);
    rows.start_span();
#pragma unroll 1
    do {
      typename WarpRows<kDim>::Weights weights{};
      const std::uint32_t keys = pipeline.next();
      if (rows.exist()) weights = rows.weigh_keys(shared_address(queries), factors, keys, first);
      const std::uint32_t values = kTiling.has_value_tiles() ? pipeline.next() : keys;
      if (rows.exist()) rows.add_values(weights, values);
      first += kTiling.tile_keys();
    } while (first < span_end);
    if (rows.exist()) rows.end_span(is_first_span, span_end == task.keys.end);
  }

  if (task.num_parts == 1) return;
  if (arrives_last(args.counters + task.first_counter + work.head, task.num_parts)) {
    merge_parts(work);
  }
}

}  // namespace

// The second launch bound is the number of thread blocks whose registers must fit in one SM.
GRAFT_KERNEL(kAttentionThreads, 3) attend_32(const TiledAttentionArgs args) { attend<32>(args); }
GRAFT_KERNEL(kAttentionThreads, 3) attend_64(const TiledAttentionArgs args) { attend<64>(args); }
GRAFT_KERNEL(kAttentionThreads, 2) attend_96(const TiledAttentionArgs args) { attend<96>(args); }
GRAFT_KERNEL(kAttentionThreads, 2) attend_128(const TiledAttentionArgs args) { attend<128>(args); }
GRAFT_KERNEL(kAttentionThreads, 2) attend_256(const TiledAttentionArgs args) { attend<256>(args); }
GRAFT_KERNEL(kAttentionThreads, 2) attend_512(const TiledAttentionArgs args) { attend<512>(args); }
GRAFT_KERNEL(kAttentionThreads, 2) attend_576(const TiledAttentionArgs args) { attend<576>(args); }

}  // namespace graft::cuda
