#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"

namespace graft {

// Allocates and reference-counts the ids of KV blocks or state slots. Publishing a block enters it
// in the prefix cache under a key. A published block with no holder stays cached until evicted.
class BlockPool {
 public:
  explicit BlockPool(int num_blocks) : num_blocks_(num_blocks) {}

  [[nodiscard]] int num_held() const { return num_held_; }
  [[nodiscard]] int num_available() const { return num_blocks_ - num_held_; }
  [[nodiscard]] bool is_held(BlockId id) const { return blocks_[id].num_holders > 0; }

  // Returns a block with one holder; one must be available. It prefers a freed block, whose memory
  // has been touched already, then a never-used one, and last evicts the least recently released.
  BlockId allocate();
  void retain(BlockId id);
  void release(BlockId id);

  // `key` must cover everything that shapes the block's contents. Does nothing if another held
  // block has the same key.
  void publish(BlockId id, const Digest& key);
  [[nodiscard]] std::optional<BlockId> find(const Digest& key) const;
  void unpublish(const Digest& key);
  void unpublish_all();

 private:
  struct Block {
    int num_holders = 0;
    std::optional<Digest> key;
    std::list<BlockId>::iterator lru_position;  // valid while it has a key and no holder
  };

  void drop_key(BlockId id);

  int num_blocks_;
  int num_held_ = 0;
  std::vector<Block> blocks_;  // those that were ever allocated
  std::vector<BlockId> free_;
  std::list<BlockId> idle_;  // cached, oldest first
  std::unordered_map<Digest, BlockId, Digest::Hash> by_key_;
};

}  // namespace graft
