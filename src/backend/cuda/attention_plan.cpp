#include "backend/cuda/attention_plan.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/cuda/table_memo.h"

namespace graft::cuda {
namespace {

static_assert(kPageTokens == kBlockSize);

// The block table entries within the attention window of any of the sequence's tokens. The sequence
// must have at least one token.
std::span<const BlockId> blocks_in_window(const AttentionOp& op, const SequenceSpan& sequence) {
  const int first = op.attention_window.first_visible(sequence.first_index) / kBlockSize;
  const int end = ceil_div(sequence.first_index + sequence.num_tokens, kBlockSize);
  return sequence.block_table.subspan(first, end - first);
}

void append_sequences(const AttentionOp& op, std::vector<std::int32_t>& key) {
  for (const SequenceSpan& sequence : op.sequences) {
    if (sequence.num_tokens == 0) continue;
    key.insert(key.end(), {sequence.first_row, sequence.num_tokens, sequence.first_index,
                           static_cast<int>(sequence.images.size())});
    for (const auto& [begin, end] : sequence.images) key.insert(key.end(), {begin, end});
    const auto blocks = blocks_in_window(op, sequence);
    key.insert(key.end(), blocks.begin(), blocks.end());
  }
}

// Keys [begin, end) of the same sequence as `keys`. Requires begin >= keys.begin.
KeyRange keys_from(const KeyRange& keys, int begin, int end) {
  return {keys.entry_of(begin), begin, end};
}

// Copies the block tables into the stream's table, and returns the key range of each row of op.q.
std::vector<KeyRange> list_visible_keys(Stream& stream, const AttentionOp& op,
                                        std::optional<int> lookahead) {
  std::vector<KeyRange> visible(op.q.rows);
  for (const SequenceSpan& sequence : op.sequences) {
    if (sequence.num_tokens == 0) continue;
    const KeyRange in_window{stream.put_variable(blocks_in_window(op, sequence)),
                             op.attention_window.first_visible(sequence.first_index)};
    for (int token = 0; token < sequence.num_tokens; ++token) {
      const int index = sequence.first_index + token;
      auto [begin, end] = op.visible_keys(sequence, index);
      if (lookahead) end = std::min(end, index + 1 + *lookahead);
      visible[sequence.first_row + token] = keys_from(in_window, begin, end);
    }
  }
  return visible;
}

int count_spans(const AttentionTask& task) {
  return ceil_div(task.keys.end, kSpanKeys) - task.keys.begin / kSpanKeys;
}

// Cuts each sequence's rows into tasks of at most `max_rows` rows, with their keys not yet split.
std::vector<AttentionTask> cut_rows(const AttentionOp& op, std::span<const KeyRange> visible,
                                    int group_size, int max_rows) {
  std::vector<AttentionTask> tasks;
  for (const SequenceSpan& sequence : op.sequences) {
    const int end = (sequence.first_row + sequence.num_tokens) * group_size;
    for (int row = sequence.first_row * group_size; row < end; row += max_rows) {
      const int num_rows = std::min(max_rows, end - row);
      KeyRange keys = visible[row / group_size];
      keys.end = visible[(row + num_rows - 1) / group_size].end;
      tasks.push_back({.keys = keys, .first_row = row, .num_rows = num_rows, .num_parts = 1});
    }
  }
  return tasks;
}

// Split-KV: cuts the keys of long tasks into parts, so that no thread block has much more than its
// share of the work. Spans must be merged from first to last, so only the first part may cover more
// than one span.
class KeySplitter {
 public:
  KeySplitter(std::vector<AttentionTask> whole, const CacheView& cache, const Stream& stream)
      : whole_(std::move(whole)), cache_(cache), max_spans_(fair_share(stream)) {
    while (!fits_scratch()) max_spans_ += ceil_div(max_spans_, 8);
  }

  [[nodiscard]] std::size_t num_partial_floats() const {
    std::size_t count = 0;
    for (const AttentionTask& task : whole_) count += partial_floats_of(task);
    return count;
  }

  [[nodiscard]] std::vector<AttentionTask> split() const {
    std::vector<AttentionTask> parts;
    int num_counters = 0;
    int num_floats = 0;
    for (const AttentionTask& task : whole_) {
      AttentionTask part = task;
      part.num_parts = count_parts(task);
      part.first_counter = num_counters;
      part.first_partial = num_floats;
      for (int begin = task.keys.begin; part.part < part.num_parts; ++part.part) {
        const int end_span = ceil_div(task.keys.end, kSpanKeys) - (part.num_parts - 1 - part.part);
        part.keys = keys_from(task.keys, begin, std::min(task.keys.end, end_span * kSpanKeys));
        parts.push_back(part);
        begin = part.keys.end;
      }
      if (part.num_parts > 1) num_counters += cache_.num_heads;
      num_floats += static_cast<int>(partial_floats_of(task));
    }
    return parts;
  }

 private:
  // The span limit per thread block: total spans over all heads / (4 * SMs). An SM runs two blocks
  // at once, and no block should take more than half of the kernel's time, so that short blocks can
  // fill in the tail.
  [[nodiscard]] int fair_share(const Stream& stream) const {
    if (stream.tuning.split_kv) {
      return *stream.tuning.split_kv ? 1 : std::numeric_limits<int>::max();
    }
    std::int64_t num_spans = 0;
    for (const AttentionTask& task : whole_) num_spans += count_spans(task);
    const int num_blocks = 4 * stream.gpu().num_multiprocessors;
    return std::max(1, static_cast<int>(num_spans * cache_.num_heads / num_blocks));
  }

  [[nodiscard]] int count_parts(const AttentionTask& task) const {
    return 1 + std::max(0, count_spans(task) - max_spans_);
  }

  [[nodiscard]] std::size_t partial_floats_of(const AttentionTask& task) const {
    const int num_parts = count_parts(task);
    if (num_parts == 1) return 0;
    return product(cache_.num_heads, num_parts, task.num_rows, partial_floats(cache_.value_dim()));
  }

  [[nodiscard]] bool fits_scratch() const {
    const auto num_split = std::ranges::count_if(
        whole_, [&](const AttentionTask& task) { return count_parts(task) > 1; });
    return num_split * cache_.num_heads <= Stream::kNumCounters &&
           num_partial_floats() * sizeof(float) <= kMaxPartialBytes;
  }

  std::vector<AttentionTask> whole_;
  CacheView cache_;
  int max_spans_;  // the most spans that a task's first part may cover
};

const std::int32_t* put_once(CudaBackend& backend, const std::vector<std::int32_t>& values) {
  return backend.state<TableMemo<const std::int32_t*>>().get(
      backend.stream(), values, [&] { return backend.stream().put(values); });
}

}  // namespace

const std::int32_t* plan_slots(CudaBackend& backend, const AttentionOp& op) {
  std::vector<std::int32_t> slots(op.k.rows, -1);
  for (const SequenceSpan& sequence : op.sequences) {
    for (int token = 0; token < sequence.num_tokens; ++token) {
      const int index = sequence.first_index + token;
      slots[sequence.first_row + token] =
          sequence.block_table[index / kBlockSize] * kBlockSize + index % kBlockSize;
    }
  }
  return put_once(backend, slots);
}

const std::int32_t* plan_query_indexes(CudaBackend& backend, const WholeAttentionOp& op) {
  std::vector<std::int32_t> indexes(op.q.rows);
  for (const auto& [begin, end] : op.groups) {
    std::iota(indexes.begin() + begin, indexes.begin() + end, 0);
  }
  return put_once(backend, indexes);
}

AttentionPlan plan_attention(CudaBackend& backend, const AttentionOp& op, const CacheView& cache,
                             int max_rows, std::optional<int> lookahead) {
  Stream& stream = backend.stream();
  const int group_size = op.q.cols / (cache.num_heads * cache.head_dim);
  std::vector<std::int32_t> key = {op.q.rows,
                                   group_size,
                                   cache.num_heads,
                                   cache.value_dim(),
                                   max_rows,
                                   op.attention_window.window.value_or(0),
                                   op.attention_window.chunk.value_or(0),
                                   op.has_bidirectional_images,
                                   lookahead.value_or(-1),
                                   stream.tuning.split_kv ? *stream.tuning.split_kv : -1};
  append_sequences(op, key);

  return backend.state<TableMemo<AttentionPlan>>().get(stream, std::move(key), [&] {
    const std::vector<KeyRange> visible = list_visible_keys(stream, op, lookahead);
    AttentionPlan plan{stream.put(visible)};
    if (max_rows == 0) return plan;
    const KeySplitter splitter(cut_rows(op, visible, group_size, max_rows), cache, stream);
    std::vector<AttentionTask> tasks = splitter.split();
    std::ranges::stable_sort(tasks, std::greater(), [](const AttentionTask& task) {
      return task.keys.end - task.keys.begin;
    });
    tasks.resize(std::bit_ceil(tasks.size()));
    plan.tasks = stream.put(tasks);
    plan.num_tasks = static_cast<int>(tasks.size());
    plan.most_rows = std::ranges::max(tasks, {}, &AttentionTask::num_rows).num_rows;
    plan.num_partial_floats = splitter.num_partial_floats();
    return plan;
  });
}

}  // namespace graft::cuda
