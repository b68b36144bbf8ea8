#pragma once

#include <span>
#include <vector>

#include "cache/block_pool.h"
#include "cache/cache_size.h"
#include "cache/partial_block_index.h"

namespace graft {

// One sequence's blocks in one group.
struct BlockTable {
  static constexpr BlockId kOutsideWindow = -1;

  std::vector<BlockId> ids;
  int first_held = 0;  // ids before this index are kOutsideWindow
};

// The KV blocks of all layers that have the same attention window. A sequence holds blocks from the
// first that its next token attends to, up to its last token or, with a limited window, as far as
// one step can advance.
class BlockGroup {
 public:
  BlockGroup(const CacheSize::Group& group, int max_chunk_tokens)
      : attention_window_(group.attention_window),
        max_chunk_tokens_(max_chunk_tokens),
        pool_(group.num_blocks) {}

  // Clears can_resume[n] unless every block that the token after the first n blocks attends to is
  // cached. keys[i] is the prefix key of block i.
  void rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const;

  // For a sequence that starts after a cached prefix, whose block keys are `keys`: has_room() says
  // whether its blocks and `num_spare` more fit, and resume() retains the cached blocks.
  [[nodiscard]] bool has_room(std::span<const Digest> keys, int num_tokens, int num_spare) const;
  BlockTable resume(std::span<const Digest> keys);

  // Releases the blocks that have left the attention window, and allocates the missing ones.
  // Returns false if too few are available.
  bool grow(BlockTable& table, int num_computed, int num_tokens);
  void release(BlockTable& table);

  PartialBlockIndex& partial_blocks() { return partial_blocks_; }
  BlockPool& pool() { return pool_; }
  [[nodiscard]] const BlockPool& pool() const { return pool_; }

 private:
  // A sequence needs blocks [first_block, end_block).
  [[nodiscard]] int first_block(int num_computed) const {
    return attention_window_.first_visible(num_computed) / kBlockSize;
  }
  [[nodiscard]] int end_block(int num_computed, int num_tokens) const;

  AttentionWindow attention_window_;
  int max_chunk_tokens_;
  BlockPool pool_;
  PartialBlockIndex partial_blocks_;
};

}  // namespace graft
