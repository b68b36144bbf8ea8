#pragma once

namespace graft {

struct HeadShape {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;

  [[nodiscard]] int query_size() const { return num_heads * head_dim; }
  [[nodiscard]] int kv_size() const { return num_kv_heads * head_dim; }
  [[nodiscard]] int qkv_size() const { return query_size() + 2 * kv_size(); }

  bool operator==(const HeadShape&) const = default;
};

}  // namespace graft
