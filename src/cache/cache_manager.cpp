#include "cache/cache_manager.h"

#include <algorithm>

namespace graft {

CacheManager::CacheManager(const CacheSize& size, bool caches_prefixes)
    : caches_prefixes_(caches_prefixes) {
  groups_.reserve(size.groups.size());
  for (const auto& group : size.groups) groups_.emplace_back(group, size.max_chunk_tokens);
  if (size.num_slots > 0) states_.emplace(size.num_slots);
}

void CacheManager::begin_step() {
  for (BlockGroup& group : groups_) group.partial_blocks().begin_step();
  if (states_) states_->begin_step();
}

CacheManager::Hit CacheManager::find(CacheHold& hold, std::span<const TokenId> tokens,
                                     int most) const {
  if (!caches_prefixes_) return {};
  hold.keys.extend(tokens);
  std::vector<bool> can_resume(most / kBlockSize + 1, true);
  const auto longest = [&] {
    while (!can_resume.back()) can_resume.pop_back();
    return static_cast<int>(can_resume.size()) - 1;
  };
  for (const BlockGroup& group : groups_) group.rule_out(hold.keys.of_blocks, can_resume);
  const int num_attention_blocks = longest();
  if (states_) states_->rule_out(hold.keys.of_blocks, can_resume);
  return {longest(), num_attention_blocks};
}

int CacheManager::count_cached(CacheHold& hold, std::span<const TokenId> tokens, int most) const {
  return find(hold, tokens, most).num_blocks * kBlockSize;
}

std::optional<int> CacheManager::start(CacheHold& hold, std::span<const TokenId> tokens, int most,
                                       int num_spare) {
  const Hit hit = find(hold, tokens, most);
  const auto keys = std::span<const Digest>(hold.keys.of_blocks).first(hit.num_blocks);
  const auto num_tokens = static_cast<int>(tokens.size());
  const auto has_room = [&](const BlockGroup& group) {
    return group.has_room(keys, num_tokens, num_spare);
  };
  if (!std::ranges::all_of(groups_, has_room) || (states_ && !states_->has_room(keys))) {
    return std::nullopt;
  }
  for (BlockGroup& group : groups_) hold.tables.push_back(group.resume(keys));
  if (states_) hold.state = states_->resume(keys, hit.num_attention_blocks, num_tokens);
  return hit.num_blocks * kBlockSize + match_partial_block(hold, tokens, hit.num_blocks, most);
}

// Partial block match: fills the sequence's first uncached block by copying a cached block that
// starts with the same tokens. Returns the number of matching tokens. The source need not be
// retained, because nothing writes to it before the copy is made.
int CacheManager::match_partial_block(CacheHold& hold, std::span<const TokenId> tokens, int block,
                                      int most) {
  if (!caches_prefixes_ || states_ || !hold.may_copy) return 0;
  const int begin = block * kBlockSize;
  const Digest parent_key = hold.keys.parent_key(block);
  // Never match the block's last token: computing that token is what publishes the block.
  int count = std::min(most - begin, kBlockSize - 1);
  std::vector<BlockId> originals;
  for (BlockGroup& group : groups_) {
    const auto found =
        group.partial_blocks().find(group.pool(), parent_key, tokens.subspan(begin, count));
    originals.push_back(found.id);
    count = found.num_tokens;
  }
  if (count == 0 || !grow(hold, begin, static_cast<int>(tokens.size()))) return 0;
  for (int i = 0; i < std::ssize(groups_); ++i) {
    const BlockId own = hold.tables[i].ids[block];
    if (own != originals[i]) copies_.push_back({i, originals[i], own});
  }
  hold.may_hold_foreign_tokens = true;
  return count;
}

bool CacheManager::grow(CacheHold& hold, int num_computed, int num_tokens) {
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    if (!groups_[i].grow(hold.tables[i], num_computed, num_tokens)) return false;
  }
  return true;
}

std::optional<StateSpan> CacheManager::advance(CacheHold& hold, std::span<const TokenId> tokens,
                                               int begin, int end) {
  // Blocks are published before they are computed, so that requests in the same step can share a
  // prefix. This is safe because a step writes all of a layer's keys before it reads any.
  const auto known = tokens.first(tokens.size() - (tokens.back() < 0 ? 1 : 0));
  const int known_end = std::min(end, static_cast<int>(known.size()));
  publish(hold, known, begin, known_end);
  if (!states_) return std::nullopt;
  StateSpan span = states_->advance(*hold.state, hold.keys.of_blocks, begin, end);
  if (caches_prefixes_ && known_end < end && end % kBlockSize == 0) {
    states_->add_pending_snapshot(*hold.state, span);
  }
  return span;
}

void CacheManager::publish_last_block(CacheHold& hold, std::span<const TokenId> tokens) {
  const auto end = static_cast<int>(tokens.size());
  if (!caches_prefixes_ || end % kBlockSize != 0) return;
  publish(hold, tokens, end - 1, end);
  if (states_) states_->publish_snapshot(*hold.state, hold.keys.of_blocks.back());
}

int CacheManager::add_draft(CacheHold& hold, int begin, int end, int count,
                            std::optional<StateSpan>& state) {
  if (states_) count = std::min(count, states_->pool().num_available());
  while (count > 0 && !grow(hold, begin, end + count)) --count;
  if (states_) states_->add_draft(*hold.state, count, *state);
  hold.may_hold_foreign_tokens |= count > 0;
  return count;
}

void CacheManager::settle(CacheHold& hold, std::span<const TokenId> tokens, int begin) {
  const auto end = static_cast<int>(tokens.size());
  publish(hold, tokens, begin, end);
  if (states_) states_->settle(*hold.state, hold.keys.of_blocks, begin, end);
}

// Publishes the blocks that tokens [begin, end) complete.
void CacheManager::publish(CacheHold& hold, std::span<const TokenId> tokens, int begin, int end) {
  if (!caches_prefixes_) return;
  hold.keys.extend(tokens);
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    for (int block = begin / kBlockSize; block < end / kBlockSize; ++block) {
      BlockPool& pool = groups_[i].pool();
      const BlockId id = hold.tables[i].ids[block];
      const Digest& key = hold.keys.of_blocks[block];
      pool.publish(id, key);
      groups_[i].partial_blocks().add(pool, id, hold.keys.parent_key(block), key,
                                      tokens.subspan(product(block, kBlockSize), kBlockSize));
    }
  }
}

void CacheManager::release(CacheHold& hold) {
  for (std::size_t i = 0; i < hold.tables.size(); ++i) groups_[i].release(hold.tables[i]);
  hold.tables.clear();
  if (hold.state) states_->release(*hold.state);
  hold.state.reset();
}

void CacheManager::forget(const CacheHold& hold) {
  for (BlockPool* pool : pools()) {
    for (const Digest& key : hold.keys.of_blocks) pool->unpublish(key);
  }
}

void CacheManager::forget_all() {
  for (BlockPool* pool : pools()) pool->unpublish_all();
}

std::vector<BlockPool*> CacheManager::pools() {
  std::vector<BlockPool*> all;
  if (states_) all.push_back(&states_->pool());
  for (BlockGroup& group : groups_) all.push_back(&group.pool());
  return all;
}

int CacheManager::num_held_blocks() const {
  int total = 0;
  for (const BlockGroup& group : groups_) total += group.pool().num_held();
  return total;
}

}  // namespace graft
