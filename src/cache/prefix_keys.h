#pragma once

#include <cassert>
#include <span>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"

namespace graft {

// The prefix cache keys of a sequence, as a hash chain. Key i hashes everything that affects the
// cache's contents up to the end of block i.
struct PrefixKeys {
  // An input besides token ids, such as an image, that affects the cache from token `index` on.
  struct Mark {
    int index = 0;
    Digest digest;
  };

  Digest root;  // hashes what affects every token, such as the adapter and the cache salt
  std::vector<Mark> marks;
  std::vector<Digest> of_blocks;

  // Hashes everything in a block's key except its own tokens. The previous block must have a key.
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
