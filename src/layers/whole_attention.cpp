#include "layers/whole_attention.h"

#include <numeric>
#include <vector>

namespace graft {

Tensor attend_within(Backend& backend, Tensor q, Tensor k, Tensor v, const HeadShape& heads,
                     int tokens_per_group, float scale) {
  const int num_groups = q.rows / tokens_per_group;
  const int blocks_per_group = ceil_div(tokens_per_group, kBlockSize);
  std::vector<BlockId> blocks(product(num_groups, blocks_per_group));
  std::iota(blocks.begin(), blocks.end(), 0);
  const TokenRange whole{0, tokens_per_group};
  std::vector<SequenceSpan> groups;
  groups.reserve(num_groups);
  for (int group = 0; group < num_groups; ++group) {
    const auto table = std::span(blocks).subspan(product(group, blocks_per_group));
    groups.push_back({group * tokens_per_group, tokens_per_group, 0, table, {&whole, 1}});
  }
  const auto store =
      backend.make_kv_store({heads.num_kv_heads, heads.head_dim}, num_groups * blocks_per_group);
  const Tensor out = backend.allocate(q.rows, q.cols);
  backend.attention({q, k, v, out, groups, scale, {}, true}, *store);
  return out;
}

}  // namespace graft
