#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/block_pool.h"

namespace graft {

// Extends a prefix cache hit into a block that matches only in part: finds a cached block that
// follows the same prefix and starts with the sequence's next tokens. For each
// PrefixKeys::parent_key() it indexes one block, the oldest that is still cached.
class PartialBlockIndex {
 public:
  struct Found {
    BlockId id = 0;
    int num_tokens = 0;  // leading tokens that match
  };

  // A block that is added is found only from the next step on, when it has been computed.
  void begin_step() { ++step_; }
  // For a block that was just published in `pool` under `key`.
  void add(const BlockPool& pool, BlockId id, const Digest& parent_key, const Digest& key,
           std::span<const TokenId> tokens);
  [[nodiscard]] Found find(const BlockPool& pool, const Digest& parent_key,
                           std::span<const TokenId> tokens) const;

 private:
  struct Entry {
    Digest parent_key;
    Digest key;
    std::array<TokenId, kBlockSize> tokens{};
    std::uint64_t step = 0;
  };

  [[nodiscard]] std::optional<BlockId> find_cached(const BlockPool& pool,
                                                   const Digest& parent_key) const;

  std::uint64_t step_ = 0;
  std::vector<std::optional<Entry>> of_blocks_;  // by id; set exactly for those in by_parent_key_
  std::unordered_map<Digest, BlockId, Digest::Hash> by_parent_key_;
};

}  // namespace graft
