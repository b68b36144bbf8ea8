#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/work_split.h"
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
  [[nodiscard]] std::byte* locate(BlockId block, int head) const;
  // Stores one head of the run's keys and values. `halves` is scratch for head_dim values.
  void write(const AttentionOp& op, const Run& run, int head, const KernelTable& kernels,
             std::uint16_t* halves);
  // Completes `task` with the run's tokens and task.num_heads query heads from `first_head` on,
  // which share a KV head, and runs it.
  void attend_run(const AttentionOp& op, const Run& run, int first_head, const KernelTable& kernels,
                  AttentionTask task) const;

  KvLayout layout_;
  KvHeadLayout head_layout_;
  Buffer memory_;
};

}  // namespace graft::cpu
