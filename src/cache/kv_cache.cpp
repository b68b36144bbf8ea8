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

KvCache::KvCache(const CachePlan& plan, const Backend& backend, CacheSize size)
    : plan_(&plan), backend_(&backend), size_(std::move(size)) {
  allocate();
}

void KvCache::release() {
  stores_.clear();
  state_stores_.clear();
}

void KvCache::allocate() try {
  if (!stores_.empty() || !state_stores_.empty()) return;
  for (const CachePlan::Store& store : plan_->stores_) {
    stores_.push_back(backend_->make_kv_store(store.layout, size_.groups[store.group].num_blocks));
  }
  for (const int num_floats : plan_->state_sizes_) {
    state_stores_.push_back(backend_->make_state_store(num_floats, size_.num_slots));
  }
} catch (...) {
  release();
  throw;
}

void KvCache::copy_blocks(std::span<const BlockCopy> copies) {
  for (std::size_t i = 0; i < stores_.size(); ++i) {
    for (const BlockCopy& copy : copies) {
      if (copy.group == plan_->stores_[i].group) stores_[i]->copy_block(copy.from, copy.to);
    }
  }
}

}  // namespace graft
