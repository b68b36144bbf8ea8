#include "cache/kv_cache.h"

#include <algorithm>
#include <utility>

namespace graft {

CacheSlot CachePlan::add(KvLayout layout, const AttentionWindow& attention_window) {
  const auto group = static_cast<int>(std::ranges::find(attention_windows_, attention_window) -
                                      attention_windows_.begin());
  if (group == std::ssize(attention_windows_)) attention_windows_.push_back(attention_window);
  layout.type = type_;
  stores_.push_back({std::move(layout), group});
  return {static_cast<int>(stores_.size()) - 1, group};
}

int CachePlan::add_state(int num_floats) {
  state_sizes_.push_back(num_floats);
  return static_cast<int>(state_sizes_.size()) - 1;
}

CacheCosts CachePlan::costs(const Backend& backend) const {
  CacheCosts costs;
  for (const AttentionWindow& attention_window : attention_windows_)
    costs.groups.push_back({attention_window});
  for (const Store& store : stores_) {
    costs.groups[store.group].block_bytes += backend.kv_block_bytes(store.layout);
  }
  for (const int num_floats : state_sizes_) costs.slot_bytes += product(num_floats, sizeof(float));
  return costs;
}

KvCache::KvCache(const CachePlan& plan, const Backend& backend, const CacheSize& size) {
  for (const CachePlan::Store& store : plan.stores_) {
    stores_.push_back(backend.make_kv_store(store.layout, size.groups[store.group].num_blocks));
    groups_.push_back(store.group);
  }
  for (const int num_floats : plan.state_sizes_) {
    state_stores_.push_back(backend.make_state_store(num_floats, size.num_slots));
  }
}

void KvCache::copy_blocks(std::span<const BlockCopy> copies) {
  for (std::size_t i = 0; i < stores_.size(); ++i) {
    for (const BlockCopy& copy : copies) {
      if (copy.group == groups_[i]) stores_[i]->copy_block(copy.from, copy.to);
    }
  }
}

}  // namespace graft
