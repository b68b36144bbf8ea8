#include "layers/whole_attention.h"

#include <vector>

namespace graft {

Tensor attend_within(Backend& backend, Tensor q, Tensor k, Tensor v, const HeadShape& heads,
                     int tokens_per_group, float scale) {
  std::vector<TokenRange> groups;
  for (int row = 0; row < q.rows; row += tokens_per_group) {
    groups.push_back({row, row + tokens_per_group});
  }
  const Tensor out = backend.allocate(q.rows, q.cols);
  backend.whole_attention({q, k, v, out, heads.head_dim, groups, scale});
  return out;
}

}  // namespace graft
