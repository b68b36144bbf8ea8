#include "cache/partial_block_index.h"

#include <algorithm>

namespace graft {

void PartialBlockIndex::add(const BlockPool& pool, BlockId id, const Digest& parent_key,
                            const Digest& key, std::span<const TokenId> tokens) {
  if (id >= std::ssize(of_blocks_)) of_blocks_.resize(id + 1);
  std::optional<Entry>& partial = of_blocks_[id];
  if (partial) by_parent_key_.erase(partial->parent_key);
  partial.reset();
  if (find_cached(pool, parent_key)) return;
  if (const auto stale = by_parent_key_.extract(parent_key)) of_blocks_[stale.mapped()].reset();
  partial = Entry{parent_key, key, {}, step_};
  std::ranges::copy(tokens, partial->tokens.begin());
  by_parent_key_.emplace(parent_key, id);
}

PartialBlockIndex::Found PartialBlockIndex::find(const BlockPool& pool, const Digest& parent_key,
                                                 std::span<const TokenId> tokens) const {
  const auto id = find_cached(pool, parent_key);
  if (!id || of_blocks_[*id]->step == step_) return {};
  const auto first_other = std::ranges::mismatch(tokens, of_blocks_[*id]->tokens).in1;
  return {*id, static_cast<int>(first_other - tokens.begin())};
}

std::optional<BlockId> PartialBlockIndex::find_cached(const BlockPool& pool,
                                                      const Digest& parent_key) const {
  const auto found = by_parent_key_.find(parent_key);
  if (found == by_parent_key_.end()) return std::nullopt;
  const BlockId id = found->second;
  return pool.find(of_blocks_[id]->key) == id ? std::optional(id) : std::nullopt;
}

}  // namespace graft
