#include "cache/block_openings.h"

#include <algorithm>

namespace graft {

void BlockOpenings::add(const BlockPool& pool, BlockId id, const Digest& stem, const Digest& key,
                        std::span<const TokenId> tokens) {
  if (id >= std::ssize(of_blocks_)) of_blocks_.resize(id + 1);
  std::optional<Opening>& opening = of_blocks_[id];
  if (opening) by_stem_.erase(opening->stem);
  opening.reset();
  if (find_cached(pool, stem)) return;
  if (const auto stale = by_stem_.extract(stem)) of_blocks_[stale.mapped()].reset();
  opening = Opening{stem, key, {}, step_};
  std::ranges::copy(tokens, opening->tokens.begin());
  by_stem_.emplace(stem, id);
}

BlockOpenings::Found BlockOpenings::find(const BlockPool& pool, const Digest& stem,
                                         std::span<const TokenId> tokens) const {
  const auto id = find_cached(pool, stem);
  if (!id || of_blocks_[*id]->step == step_) return {};
  const auto first_other = std::ranges::mismatch(tokens, of_blocks_[*id]->tokens).in1;
  return {*id, static_cast<int>(first_other - tokens.begin())};
}

std::optional<BlockId> BlockOpenings::find_cached(const BlockPool& pool, const Digest& stem) const {
  const auto found = by_stem_.find(stem);
  if (found == by_stem_.end()) return std::nullopt;
  const BlockId id = found->second;
  return pool.find(of_blocks_[id]->key) == id ? std::optional(id) : std::nullopt;
}

}  // namespace graft
