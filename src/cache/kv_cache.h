#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "backend/backend.h"

namespace graft {

struct CacheSlot {
  int store = 0;
  int group = 0;
};

// What a model's layers need to remember for each token.
class CachePlan {
 public:
  explicit CachePlan(KvType type) : type_(type) {}

  // Returns the slot under which the layer will find its store.
  CacheSlot add(KvLayout layout, Reach /*reach*/) {
    layout.type = type_;
    layouts_.push_back(std::move(layout));
    return {static_cast<int>(layouts_.size()) - 1, 0};
  }

  int add_state(int /*num_floats*/) { throw std::logic_error("no recurrent layers yet"); }

  [[nodiscard]] const std::vector<KvLayout>& layouts() const { return layouts_; }

  // Over all layers: a block id stands for one block in each.
  [[nodiscard]] std::size_t block_bytes(const Backend& backend) const {
    std::size_t total = 0;
    for (const KvLayout& layout : layouts_) total += backend.kv_block_bytes(layout);
    return total;
  }

 private:
  KvType type_;
  std::vector<KvLayout> layouts_;
};

class KvCache {
 public:
  KvCache(const CachePlan& plan, const Backend& backend, int num_blocks) {
    for (const KvLayout& layout : plan.layouts()) {
      stores_.push_back(backend.make_kv_store(layout, num_blocks));
    }
  }

  StateStore& state_store(int /*slot*/) { throw std::logic_error("no recurrent layers yet"); }
  KvStore& store(int slot) { return *stores_[slot]; }

 private:
  std::vector<std::unique_ptr<KvStore>> stores_;
};

}  // namespace graft
