#include "backend/cpu/paged_attention.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/host/kv_rounding.h"

namespace graft::cpu {
namespace {

static_assert(kKvBlockTokens == kBlockSize);

KvEncoding encoding_of(KvType type) {
  switch (type) {
    case KvType::kFp8E4M3:
      return KvEncoding::kE4M3;
    case KvType::kFp8E5M2:
      return KvEncoding::kE5M2;
    case KvType::kInt8:
      return KvEncoding::kInt8;
    default:
      return KvEncoding::kF16;
  }
}

KvHeadLayout head_layout_of(const KvLayout& layout) {
  const bool is_f16 = layout.type == KvType::kAuto;
  const std::size_t channel_bytes = product(kBlockSize, is_f16 ? 2 : 1);
  KvHeadLayout head{encoding_of(layout.type), layout.head_dim, layout.value_dim(),
                    round_up(layout.value_dim(), kPanelRows),
                    round_up(layout.head_dim, kPanelRows)};
  if (layout.latent_dim > 0) {
    head.scales_offset = head.padded_key_dim * channel_bytes;
  } else {
    head.values_offset = round_up(head.head_dim * channel_bytes, kLineBytes);
    head.scales_offset = head.values_offset + head.padded_dim * channel_bytes;
  }
  const std::size_t scale_bytes = is_f16 ? 0 : product(2, kBlockSize, sizeof(float));
  head.size_bytes = head.scales_offset + scale_bytes;
  head.band_bytes = product(head.size_bytes, kBandBlocks, layout.num_kv_heads);
  return head;
}

// The query heads in one task. A large group, as in latent attention, is cut into several tasks, so
// that threads can share it and its sums stay in the CPU cache.
int heads_per_task(int group_size) {
  constexpr int kMostHeads = 32;
  while (group_size > kMostHeads && group_size % 2 == 0) group_size /= 2;
  return group_size;
}

}  // namespace

PagedKvStore::PagedKvStore(KvLayout layout, int num_blocks)
    : layout_(std::move(layout)),
      head_layout_(head_layout_of(layout_)),
      memory_(ceil_div(num_blocks, kBandBlocks) * head_layout_.band_bytes, Buffer::Pages::kHuge) {}

std::size_t PagedKvStore::block_bytes(const KvLayout& layout) {
  return head_layout_of(layout).size_bytes * layout.num_kv_heads;
}

std::byte* PagedKvStore::locate(BlockId block, int head) const {
  return memory_.data() + block / kBandBlocks * head_layout_.band_bytes +
         (head * kBandBlocks + block % kBandBlocks) * head_layout_.size_bytes;
}

void PagedKvStore::copy_block(BlockId from, BlockId to) {
  for (int head = 0; head < layout_.num_kv_heads; ++head) {
    std::copy_n(locate(from, head), head_layout_.size_bytes, locate(to, head));
  }
}

void PagedKvStore::write(const AttentionOp& op, const Run& run, int head,
                         const KernelTable& kernels, std::uint16_t* halves) {
  const std::size_t dim = layout_.head_dim;
  const bool is_latent = layout_.latent_dim > 0;
  std::byte* block = locate(run.sequence->block_table[run.first_index / kBlockSize], head);
  for (int token = 0; token < run.num_tokens; ++token) {
    const int slot = run.first_index % kBlockSize + token;
    const std::span key(op.k.row(run.first_row + token) + head * dim, dim);
    const auto value = is_latent ? std::span<float>()
                                 : std::span(op.v.row(run.first_row + token) + head * dim, dim);
    const std::size_t value_index = product(slot, head_layout_.padded_dim);
    if (layout_.type == KvType::kAuto) {
      auto* keys = reinterpret_cast<std::uint16_t*>(block);
      auto* values = reinterpret_cast<std::uint16_t*>(block + head_layout_.values_offset);
      kernels.round_to_f16(key.data(), layout_.head_dim, halves);
      for (std::size_t i = 0; i < dim; ++i) keys[i * kBlockSize + slot] = halves[i];
      if (!is_latent) kernels.round_to_f16(value.data(), layout_.head_dim, values + value_index);
    } else {
      auto* codes = reinterpret_cast<std::uint8_t*>(block);
      auto* scales = reinterpret_cast<float*>(block + head_layout_.scales_offset);
      scales[slot] = round_kv(layout_.type, scale_of_head(layout_.key_scales, head), key,
                              codes + slot, kBlockSize);
      scales[kBlockSize + slot] =
          is_latent ? scales[slot]
                    : round_kv(layout_.type, scale_of_head(layout_.value_scales, head), value,
                               codes + head_layout_.values_offset + value_index, 1);
    }
  }
}

void PagedKvStore::attend_run(const AttentionOp& op, const Run& run, int first_head,
                              const KernelTable& kernels, AttentionTask task) const {
  std::array<std::int32_t, kBlockSize> begins{};
  std::array<std::int32_t, kBlockSize> ends{};
  for (int token = 0; token < run.num_tokens; ++token) {
    const TokenRange keys = op.visible_keys(*run.sequence, run.first_index + token);
    begins[token] = keys.begin;
    ends[token] = keys.end;
  }
  const int num_heads = op.q.cols / layout_.head_dim;
  task.layout = &head_layout_;
  task.cache = locate(0, first_head / (num_heads / layout_.num_kv_heads));
  task.block_table = run.sequence->block_table.data();
  task.q = op.q.row(run.first_row) + product(first_head, layout_.head_dim);
  task.out = op.out.row(run.first_row) + product(first_head, layout_.value_dim());
  task.token_stride = num_heads;
  task.num_tokens = run.num_tokens;
  task.begins = begins.data();
  task.ends = ends.data();
  task.scale = op.scale;
  task.score_cap = op.score_cap.value_or(0.0F);
  if (op.sinks.rows > 0) task.sinks = op.sinks.row(run.first_row) + first_head;
  kernels.attend(task);
}

void PagedKvStore::attend(const AttentionOp& op, const KernelTable& kernels, ThreadPool& pool,
                          Arena& arena) {
  using Part = AttentionTask::Part;
  const Arena::Scope scope(arena);
  const int num_query_heads = op.q.cols / layout_.head_dim;
  const int group = heads_per_task(num_query_heads / layout_.num_kv_heads);
  const int num_groups = group > 0 ? num_query_heads / group : layout_.num_kv_heads;
  const AttentionSplit split = split_attention(op, num_groups, pool.num_threads());
  // Each thread's scratch starts with room for a latent cache's values.
  const std::size_t latent_bytes =
      layout_.latent_dim > 0 ? product(kSpanTokens, head_layout_.padded_dim, sizeof(std::uint16_t))
                             : 0;
  const int row_floats = head_layout_.padded_key_dim + head_layout_.padded_dim + 2;
  std::vector<std::byte*> scratch(pool.num_threads());
  for (std::byte*& memory : scratch) {
    memory = arena.allocate_bytes(
        latent_bytes + product(kBlockSize, std::max(group, 1), row_floats, sizeof(float)));
  }

  pool.run(op.k.rows > 0 ? static_cast<int>(split.runs.size()) : 0, [&](int run, int thread) {
    for (int head = 0; head < layout_.num_kv_heads; ++head) {
      write(op, split.runs[run], head, kernels, reinterpret_cast<std::uint16_t*>(scratch[thread]));
    }
  });
  if (op.q.rows == 0) return;

  const auto partial_floats = [&](const Run& run) {
    return product(run.num_spans, run.num_tokens, group, head_layout_.padded_dim + 2);
  };
  std::vector<float*> partials(split.runs.size());  // null unless the run is shared
  for (const int run : split.shared_runs) {
    partials[run] = arena.allocate<float>(partial_floats(split.runs[run]) * num_groups);
  }
  const auto compute = [&](const RunShare& share, Part part, int index, int thread) {
    const Run& run = split.runs[share.run];
    attend_run(
        op, run, index * group, kernels,
        {.num_heads = group,
         .scratch = reinterpret_cast<float*>(scratch[thread] + latent_bytes),
         .latent_values = latent_bytes > 0 ? scratch[thread] : nullptr,
         .part = part,
         .first_span = share.first_span,
         .num_spans = share.num_spans,
         .partials =
             part == Part::kWhole ? nullptr : partials[share.run] + index * partial_floats(run)});
  };
  // Order tasks by head, so that a long sequence's keys stay in the CPU cache across its runs.
  const auto num_shares = static_cast<int>(split.shares.size());
  pool.run(num_shares * num_groups, [&](int task, int thread) {
    const RunShare& share = split.shares[task % num_shares];
    const Part part = partials[share.run] == nullptr ? Part::kWhole : Part::kSpans;
    compute(share, part, task / num_shares, thread);
  });
  pool.run(static_cast<int>(split.shared_runs.size()) * num_groups, [&](int task, int thread) {
    const int run = split.shared_runs[task / num_groups];
    compute({run, 0, split.runs[run].num_spans}, Part::kMerge, task % num_groups, thread);
  });
}

}  // namespace graft::cpu
