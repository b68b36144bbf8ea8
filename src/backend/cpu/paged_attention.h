#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/operands.h"
#include "base/arena.h"
#include "base/buffer.h"
#include "base/thread_pool.h"

namespace graft::cpu {

// One layer's cache, as kernel_table.h lays it out, in F16 or an 8-bit type.
class PagedKvStore final : public KvStore {
 public:
  PagedKvStore(KvLayout layout, int num_blocks);

  static std::size_t block_bytes(const KvLayout& layout);
  [[nodiscard]] std::size_t size_bytes() const override { return memory_.size(); }
  void copy_block(BlockId from, BlockId to) override;

  // Backend::attention.
  void attend(const AttentionOp& op, const KernelTable& kernels, ThreadPool& pool, Arena& arena);

 private:
  // The tokens of a sequence that lie in one block.
  struct Run {
    const SequenceSpan* sequence;
    int first_row;
    int first_index;
    int num_tokens;
  };

  static std::vector<Run> split_into_runs(std::span<const SequenceSpan> sequences);
  [[nodiscard]] std::byte* locate(BlockId block, int head) const;
  void write(const AttentionOp& op, const Run& run, int head);

  KvLayout layout_;
  KvHeadLayout head_layout_;
  Buffer memory_;
};

}  // namespace graft::cpu
