#include "cache/block_group.h"

#include <algorithm>
#include <utility>

namespace graft {

int BlockGroup::end_block(int num_computed, int num_tokens) const {
  return std::min(ceil_div(num_tokens, kBlockSize),
                  first_block(num_computed) +
                      max_held_blocks(attention_window_, num_tokens, max_chunk_tokens_));
}

void BlockGroup::rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const {
  int last_missing = -1;
  for (int n = 1; n < std::ssize(can_resume); ++n) {
    if (!pool_.find(keys[n - 1])) last_missing = n - 1;
    // Block n - 1 is required even if it is outside the attention window, so that a hit always
    // means that an earlier request computed this prefix.
    if (last_missing >= std::min(first_block(n * kBlockSize), n - 1)) can_resume[n] = false;
  }
}

bool BlockGroup::has_room(std::span<const Digest> keys, int num_tokens, int num_spare) const {
  const int num_cached = static_cast<int>(keys.size()) * kBlockSize;
  const int first = first_block(num_cached);
  const auto num_shared = std::ranges::count_if(
      keys.subspan(first), [&](const Digest& key) { return pool_.is_held(*pool_.find(key)); });
  return end_block(num_cached, num_tokens) - first - num_shared + num_spare <=
         pool_.num_available();
}

BlockTable BlockGroup::resume(std::span<const Digest> keys) {
  const int first = first_block(static_cast<int>(keys.size()) * kBlockSize);
  BlockTable table{std::vector<BlockId>(first, BlockTable::kOutsideWindow), first};
  for (const Digest& key : keys.subspan(first)) {
    table.ids.push_back(*pool_.find(key));
    pool_.retain(table.ids.back());
  }
  return table;
}

bool BlockGroup::grow(BlockTable& table, int num_computed, int num_tokens) {
  for (; table.first_held < first_block(num_computed); ++table.first_held) {
    pool_.release(std::exchange(table.ids[table.first_held], BlockTable::kOutsideWindow));
  }
  const int end = end_block(num_computed, num_tokens);
  if (end - std::ssize(table.ids) > pool_.num_available()) return false;
  while (std::ssize(table.ids) < end) table.ids.push_back(pool_.allocate());
  return true;
}

void BlockGroup::release(BlockTable& table) {
  // Release in reverse order, so that the end of a cached prefix is evicted before its start.
  for (; std::ssize(table.ids) > table.first_held; table.ids.pop_back()) {
    pool_.release(table.ids.back());
  }
  table = {};
}

}  // namespace graft
