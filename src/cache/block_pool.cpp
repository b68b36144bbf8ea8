#include "cache/block_pool.h"

#include <cassert>

namespace graft {

BlockId BlockPool::allocate() {
  assert(num_available() > 0);
  if (free_.empty() && static_cast<int>(blocks_.size()) < num_blocks_) {
    free_.push_back(static_cast<BlockId>(blocks_.size()));
    blocks_.emplace_back();
  }
  if (free_.empty()) drop_key(idle_.front());
  const BlockId id = free_.back();
  free_.pop_back();
  blocks_[id].num_holders = 1;
  ++num_held_;
  return id;
}

void BlockPool::retain(BlockId id) {
  Block& block = blocks_[id];
  if (block.num_holders++ > 0) return;
  assert(block.key);
  idle_.erase(block.lru_position);
  ++num_held_;
}

void BlockPool::release(BlockId id) {
  Block& block = blocks_[id];
  assert(block.num_holders > 0);
  if (--block.num_holders > 0) return;
  --num_held_;
  if (block.key) {
    block.lru_position = idle_.insert(idle_.end(), id);
  } else {
    free_.push_back(id);
  }
}

void BlockPool::publish(BlockId id, const Digest& key) {
  assert(is_held(id) && !blocks_[id].key);
  if (const auto twin = find(key); twin && !is_held(*twin)) drop_key(*twin);
  if (by_key_.emplace(key, id).second) blocks_[id].key = key;
}

std::optional<BlockId> BlockPool::find(const Digest& key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? std::nullopt : std::optional(found->second);
}

void BlockPool::unpublish(const Digest& key) {
  if (const auto id = find(key)) drop_key(*id);
}

void BlockPool::drop_key(BlockId id) {
  Block& block = blocks_[id];
  if (!block.key) return;
  by_key_.erase(*block.key);
  block.key.reset();
  if (block.num_holders == 0) {
    idle_.erase(block.lru_position);
    free_.push_back(id);
  }
}

void BlockPool::unpublish_all() {
  for (BlockId id = 0; id < static_cast<BlockId>(blocks_.size()); ++id) drop_key(id);
}

}  // namespace graft
