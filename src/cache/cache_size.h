#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/operands.h"
#include "base/arithmetic.h"

namespace graft {

// The most blocks that a sequence holds at once in layers with this attention window, if no step
// computes more than `max_chunk_tokens` of its tokens.
inline int max_held_blocks(const AttentionWindow& attention_window, int num_tokens,
                           int max_chunk_tokens) {
  const std::int64_t num_seen =
      attention_window.window.value_or(attention_window.chunk.value_or(num_tokens));
  return static_cast<int>(std::min<std::int64_t>(
      ceil_div(num_tokens, kBlockSize), ceil_div(num_seen - 1 + max_chunk_tokens, kBlockSize) + 1));
}

// The bytes per block and per slot of a model's cache. A group is the layers that have the same
// attention window, and one block id names a block in each of them. Likewise, one slot id names a
// state in each recurrent layer.
struct CacheCosts {
  struct Group {
    AttentionWindow attention_window;
    std::size_t block_bytes = 0;
  };

  std::vector<Group> groups;
  std::size_t slot_bytes = 0;  // 0 without recurrent layers

  // The most bytes of KV blocks that one sequence holds at once. Its state slot is not counted.
  [[nodiscard]] std::size_t max_held_bytes(int num_tokens, int max_chunk_tokens) const {
    std::size_t total = 0;
    for (const Group& group : groups) {
      total +=
          group.block_bytes * max_held_blocks(group.attention_window, num_tokens, max_chunk_tokens);
    }
    return total;
  }
};

// The number of blocks in each group, and of state slots. They must suffice for any one sequence,
// which with prefix caching needs two slots: its own, and the snapshot that it starts from.
struct CacheSize {
  struct Group {
    AttentionWindow attention_window;
    int num_blocks = 0;
  };

  std::vector<Group> groups;
  int num_slots = 0;
  int max_chunk_tokens = 0;
};

}  // namespace graft
