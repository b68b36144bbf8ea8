#pragma once

#include <span>
#include <vector>

#include "cache/block_openings.h"
#include "cache/block_pool.h"
#include "cache/cache_size.h"

namespace graft {

// One sequence's blocks in one group.
struct BlockTable {
  static constexpr BlockId kOutOfReach = -1;

  std::vector<BlockId> ids;
  int first_held = 0;  // those before are kOutOfReach
};

// The blocks of the attention layers of one reach. A sequence holds them from the first that its
// next token sees, up to its last token or as far as a step can get.
class BlockGroup {
 public:
  BlockGroup(const CacheSize::Group& group, int max_chunk_tokens)
      : reach_(group.reach), max_chunk_tokens_(max_chunk_tokens), pool_(group.num_blocks) {}

  // Clears can_resume[n] unless the token after n blocks would find all that it sees in the cache.
  void rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const;

  // Here `keys` are those of the blocks that the sequence resumes after.
  [[nodiscard]] bool has_room(std::span<const Digest> keys, int num_tokens, int num_spare) const;
  BlockTable resume(std::span<const Digest> keys);

  // Gives back what has gone out of reach, and takes what is missing. False if there is too little.
  bool grow(BlockTable& table, int num_computed, int num_tokens);
  void release(BlockTable& table);

  BlockOpenings& openings() { return openings_; }
  BlockPool& pool() { return pool_; }
  [[nodiscard]] const BlockPool& pool() const { return pool_; }

 private:
  // The blocks that a sequence needs.
  [[nodiscard]] int first_block(int num_computed) const {
    return reach_.first_visible(num_computed) / kBlockSize;
  }
  [[nodiscard]] int end_block(int num_computed, int num_tokens) const;

  Reach reach_;
  int max_chunk_tokens_;
  BlockPool pool_;
  BlockOpenings openings_;
};

}  // namespace graft
