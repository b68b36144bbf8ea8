#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "cache/block_copy.h"
#include "cache/cache_size.h"

namespace graft {

// Where an attention layer finds its store in the cache, and its block tables in a step. A layer
// that borrows another's keys and values uses the same slot.
struct CacheSlot {
  int store = 0;
  int group = 0;
};

// The KV stores and recurrent states that a model's layers declare while the model is built.
class CachePlan {
 public:
  explicit CachePlan(KvType type) : type_(type) {}

  [[nodiscard]] KvType type() const { return type_; }
  [[nodiscard]] bool is_fp8() const {
    return type_ == KvType::kFp8E4M3 || type_ == KvType::kFp8E5M2;
  }

  CacheSlot add(KvLayout layout, const AttentionWindow& attention_window);
  // Returns the index of a recurrent layer's store.
  int add_state(int num_floats);

  [[nodiscard]] CacheCosts costs(const Backend& backend) const;

 private:
  friend class KvCache;

  struct Store {
    KvLayout layout;
    int group = 0;
  };

  KvType type_;
  std::vector<Store> stores_;
  std::vector<AttentionWindow> attention_windows_;  // one for each group
  std::vector<int> state_sizes_;
};

// The memory behind a plan. The plan and the backend must outlive it.
class KvCache {
 public:
  KvCache(const CachePlan& plan, const Backend& backend, CacheSize size);

  KvStore& store(int index) { return *stores_[index]; }
  StateStore& state_store(int index) { return *state_stores_[index]; }
  // Makes the copies in the order given.
  void copy_blocks(std::span<const BlockCopy> copies);

  // Destroys the stores, which may not be used until allocate().
  void release();
  // Makes empty stores, unless they exist. If it throws, there are none.
  void allocate();

 private:
  const CachePlan* plan_;
  const Backend* backend_;
  CacheSize size_;
  std::vector<std::unique_ptr<KvStore>> stores_;
  std::vector<std::unique_ptr<StateStore>> state_stores_;
};

}  // namespace graft
