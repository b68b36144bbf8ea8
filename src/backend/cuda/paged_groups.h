#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "backend/operands.h"

namespace graft {

// Recasts a WholeAttentionOp as paged attention. Each group becomes a sequence in a temporary cache
// and is marked as one image, so that its tokens attend bidirectionally.
class PagedGroups {
 public:
  explicit PagedGroups(std::span<const TokenRange> groups) : images_(groups.size()) {
    int num_blocks = 0;
    for (const auto& [begin, end] : groups) num_blocks += ceil_div(end - begin, kBlockSize);
    blocks_.resize(num_blocks);
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::span<const BlockId> unused = blocks_;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const int num_tokens = groups[i].end - groups[i].begin;
      images_[i] = {0, num_tokens};
      sequences_.push_back({groups[i].begin, num_tokens, 0, unused, {&images_[i], 1}});
      unused = unused.subspan(ceil_div(num_tokens, kBlockSize));
    }
  }
  PagedGroups(const PagedGroups&) = delete;
  PagedGroups& operator=(const PagedGroups&) = delete;

  [[nodiscard]] int num_blocks() const { return static_cast<int>(blocks_.size()); }

  // The result refers to this object.
  [[nodiscard]] AttentionOp as_paged(const WholeAttentionOp& op) const {
    return {op.q, op.k, op.v, op.out, sequences_, op.scale, {}, true};
  }

 private:
  std::vector<BlockId> blocks_;
  std::vector<TokenRange> images_;
  std::vector<SequenceSpan> sequences_;
};

}  // namespace graft
