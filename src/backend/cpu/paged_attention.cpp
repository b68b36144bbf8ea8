#include "backend/cpu/paged_attention.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/host/kv_rounding.h"
#include "base/small_floats.h"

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
  KvHeadLayout head{encoding_of(layout.type), layout.head_dim,
                    round_up(layout.head_dim, kPanelRows)};
  head.values_offset = round_up(head.head_dim * channel_bytes, kLineBytes);
  head.scales_offset = head.values_offset + head.padded_dim * channel_bytes;
  const std::size_t scale_bytes = is_f16 ? 0 : product(2, kBlockSize, sizeof(float));
  head.size_bytes = head.scales_offset + scale_bytes;
  head.band_bytes = product(head.size_bytes, kBandBlocks, layout.num_kv_heads);
  return head;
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

std::vector<PagedKvStore::Run> PagedKvStore::split_into_runs(
    std::span<const SequenceSpan> sequences) {
  std::vector<Run> runs;
  for (const SequenceSpan& sequence : sequences) {
    for (int done = 0; done < sequence.num_tokens; done += runs.back().num_tokens) {
      const int index = sequence.first_index + done;
      runs.push_back({&sequence, sequence.first_row + done, index,
                      std::min(sequence.num_tokens - done, kBlockSize - index % kBlockSize)});
    }
  }
  // The longest first, so that the threads end together.
  std::ranges::sort(runs, std::greater<>(),
                    [](const Run& run) { return product(run.first_index + 1, run.num_tokens); });
  return runs;
}

void PagedKvStore::write(const AttentionOp& op, const Run& run, int head) {
  const std::size_t dim = layout_.head_dim;
  std::byte* block = locate(run.sequence->block_table[run.first_index / kBlockSize], head);
  for (int token = 0; token < run.num_tokens; ++token) {
    const int slot = run.first_index % kBlockSize + token;
    const std::span key(op.k.row(run.first_row + token) + head * dim, dim);
    const std::span value(op.v.row(run.first_row + token) + head * dim, dim);
    const std::size_t value_index = product(slot, head_layout_.padded_dim);
    if (layout_.type == KvType::kAuto) {
      auto* keys = reinterpret_cast<std::uint16_t*>(block);
      auto* values = reinterpret_cast<std::uint16_t*>(block + head_layout_.values_offset);
      for (std::size_t i = 0; i < dim; ++i) keys[i * kBlockSize + slot] = float_to_f16(key[i]);
      std::ranges::transform(value, values + value_index, float_to_f16);
    } else {
      auto* codes = reinterpret_cast<std::uint8_t*>(block);
      auto* scales = reinterpret_cast<float*>(block + head_layout_.scales_offset);
      scales[slot] = round_kv(layout_.type, scale_of_head(layout_.key_scales, head), key,
                              codes + slot, kBlockSize);
      scales[kBlockSize + slot] =
          round_kv(layout_.type, scale_of_head(layout_.value_scales, head), value,
                   codes + head_layout_.values_offset + value_index, 1);
    }
  }
}

void PagedKvStore::attend(const AttentionOp& op, const KernelTable& kernels, ThreadPool& pool,
                          Arena& arena) {
  const std::vector<Run> runs = split_into_runs(op.sequences);
  const int num_runs = static_cast<int>(runs.size());
  pool.run(op.k.rows > 0 ? num_runs : 0, [&](int run, int /*thread*/) {
    for (int head = 0; head < layout_.num_kv_heads; ++head) write(op, runs[run], head);
  });

  const Arena::Scope scope(arena);
  const int group = op.q.cols / (layout_.num_kv_heads * layout_.head_dim);
  const std::size_t scratch_floats = product(kBlockSize, group, 2, head_layout_.padded_dim + 1);
  auto* scratch = arena.allocate<float>(scratch_floats * pool.num_threads());
  // Head by head, so that a long sequence's keys stay in the cache from one run to the next.
  pool.run(num_runs * layout_.num_kv_heads, [&](int task, int thread) {
    const Run& run = runs[task % num_runs];
    const int head = task / num_runs;
    const std::size_t column = product(head, group, layout_.head_dim);
    std::array<std::int32_t, kBlockSize> begins{};
    std::array<std::int32_t, kBlockSize> ends{};
    for (int token = 0; token < run.num_tokens; ++token) {
      const TokenRange keys = op.visible_keys(*run.sequence, run.first_index + token);
      begins[token] = keys.begin;
      ends[token] = keys.end;
    }
    kernels.attend({.layout = &head_layout_,
                    .cache = locate(0, head),
                    .block_table = run.sequence->block_table.data(),
                    .q = op.q.row(run.first_row) + column,
                    .out = op.out.row(run.first_row) + column,
                    .token_stride = op.q.cols,
                    .num_tokens = run.num_tokens,
                    .num_heads = group,
                    .begins = begins.data(),
                    .ends = ends.data(),
                    .scale = op.scale,
                    .scratch = scratch + thread * scratch_floats});
  });
}

}  // namespace graft::cpu
