#pragma once

#include <algorithm>

#include "base/arithmetic.h"

// Which outputs and heads each rank keeps.

namespace graft {

// Some consecutive outputs or heads. It may be empty.
struct Share {
  int first = 0;
  int count = 0;

  Share operator*(int size) const { return {first * size, count * size}; }
};

// Part `index` of `total` things in `num_parts` nearly equal parts.
inline Share part_of(int total, int index, int num_parts) {
  const auto bound = [&](int part) {
    return static_cast<int>(ceil_div(product(total, part), num_parts));
  };
  return {bound(index), bound(index + 1) - bound(index)};
}

inline Share share_of_outputs(int num_outputs, int rank, int num_ranks) {
  constexpr int kUnit = 16;  // kernels compute this many at once
  const Share share = part_of(ceil_div(num_outputs, kUnit), rank, num_ranks) * kUnit;
  const int first = std::min(share.first, num_outputs);
  return {first, std::min(share.count, num_outputs - first)};
}

// If ranks outnumber KV heads, several ranks replicate one KV head and divide its query heads.
inline Share share_of_kv_heads(int num_kv_heads, int rank, int num_ranks) {
  if (num_kv_heads >= num_ranks) return part_of(num_kv_heads, rank, num_ranks);
  return {rank * num_kv_heads / num_ranks, 1};
}

inline Share share_of_query_heads(int num_heads, int num_kv_heads, int rank, int num_ranks) {
  const int group = num_heads / num_kv_heads;
  const Share kv = share_of_kv_heads(num_kv_heads, rank, num_ranks);
  if (num_kv_heads >= num_ranks) return kv * group;
  const Share keepers = part_of(num_ranks, kv.first, num_kv_heads);
  const Share queries = part_of(group, rank - keepers.first, keepers.count);
  return {kv.first * group + queries.first, queries.count};
}

}  // namespace graft
