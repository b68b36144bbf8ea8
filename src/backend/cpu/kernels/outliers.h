#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/simd.h"

namespace graft::cpu::GRAFT_ISA {

// Calls work(token, column, value) for each outlier of `num_tokens` slabs, in order. They are first
// gathered into one list, since a loop for each token would mispredict most of its exits.
template <class Work>
GRAFT_INLINE void for_each_outlier(const Int8Slab* x, int num_tokens, const Work& work) {
  static_assert(kMaxOutliers == sizeof(std::uint64_t));
  constexpr int kListTokens = 32;
  std::uint8_t tokens[kListTokens * kMaxOutliers];
  std::uint8_t cols[kListTokens * kMaxOutliers];
  float values[kListTokens * kMaxOutliers];
  for (int first = 0; first < num_tokens; first += kListTokens, x += kListTokens) {
    int count = 0;
    for (int t = 0; t < smaller(kListTokens, num_tokens - first); ++t) {
      store(tokens + count, std::uint64_t{0x0101010101010101} * t);
      std::memcpy(cols + count, x[t].outlier_cols, sizeof x->outlier_cols);
      std::memcpy(values + count, x[t].outlier_values, sizeof x->outlier_values);
      count += x[t].num_outliers;
    }
    for (int i = 0; i < count; ++i) work(first + tokens[i], unsigned{cols[i]}, values[i]);
  }
}

}  // namespace graft::cpu::GRAFT_ISA
