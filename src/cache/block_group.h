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
  int first_held = 0;  // those before are kOutOfReach
};

// The blocks of the attention layers of one reach. A sequence holds them from the first that its
// next token sees, up to its last token or as far as a step can get.
class BlockGroup {
 public:
  BlockGroup(const CacheSize::Group& group, int max_chunk_tokens)
      : attention_window_(group.attention_window),
        max_chunk_tokens_(max_chunk_tokens),
        pool_(group.num_blocks) {}

  // Clears can_resume[n] unless the token after n blocks would find all that it sees in the cache.
  void rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const;

  // Here `keys` are those of the blocks that the sequence resumes after.
  [[nodiscard]] bool has_room(std::span<const Digest> keys, int num_tokens, int num_spare) const;
  BlockTable resume(std::span<const Digest> keys);

  // Gives back what has gone out of reach, and takes what is missing. False if there is too little.
  bool grow(BlockTable& table, int num_computed, int num_tokens);
  void release(BlockTable& table);

  PartialBlockIndex& partial_blocks() { return partial_blocks_; }
  BlockPool& pool() { return pool_; }
  [[nodiscard]] const BlockPool& pool() const { return pool_; }

 private:
  // The blocks that a sequence needs.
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
