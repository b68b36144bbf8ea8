#pragma once

#include <numeric>
#include <vector>

#include "layers/embedding.h"
#include "vision/vision.h"

namespace graft {

// Learned positions that a checkpoint keeps as a bare tensor. Unlike an Embedding, it can have no
// LoRA, but an adapter may bring its own copy.
class PositionTable {
 public:
  PositionTable(const WeightScope& scope, const Shape& shape)
      : module_(&scope.table->add_table(scope.name, shape)) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  // The rows must share an adapter.
  Tensor operator()(const Rows& rows, std::span<const TokenId> indexes) const {
    const auto& saved = rows.segments.front().override_of(*module_).table;
    const Tensor out = rows.allocate(module_->cols);
    rows.backend->embed(saved ? *saved : *module_->table, indexes, out);
    return out;
  }

 private:
  const Module* module_;
};

// Of a PositionTable or an Embedding.
template <class Table>
Tensor all_rows(const TilePass& pass, const Table& table) {
  std::vector<TokenId> indexes(table.module().rows);
  std::iota(indexes.begin(), indexes.end(), 0);
  return table(pass.rows(table.module().rows), indexes);
}

}  // namespace graft
