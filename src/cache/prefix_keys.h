#pragma once

#include <cassert>
#include <span>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"

namespace graft {

// A hash chain over a sequence. Key i covers all that shapes the cache up to the end of block i.
struct PrefixKeys {
  // Something other than a token's id that has an effect from that token on, such as an image.
  struct Mark {
    int index = 0;
    Digest digest;
  };

  Digest root;  // what has an effect on every token
  std::vector<Mark> marks;
  std::vector<Digest> of_blocks;

  // Covers what a block's key does, except its own tokens. The block before must have a key.
  [[nodiscard]] Digest parent_key(int block) const {
    Digest digest = block == 0 ? root : of_blocks[block - 1];
    for (const Mark& mark : marks) {
      if (mark.index / kBlockSize != block) continue;
      digest = digest.with_value(mark.digest).with_value(mark.index);
    }
    return digest;
  }

  // Adds the keys of the full blocks that have none yet.
  void extend(std::span<const TokenId> tokens) {
    while (of_blocks.size() < tokens.size() / kBlockSize) {
      const auto block = tokens.subspan(of_blocks.size() * kBlockSize, kBlockSize);
      assert(block.back() >= 0);  // not a token_in_slot()
      const Digest before = parent_key(static_cast<int>(of_blocks.size()));
      of_blocks.push_back(before.with_bytes(std::as_bytes(block)));
    }
  }
};

}  // namespace graft
