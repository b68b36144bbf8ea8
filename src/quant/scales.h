#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "quant/canonical.h"
#include "quant/module_tensors.h"

namespace graft {

// The part of a weight that shares one scale. Blocks at the edges may be partial.
struct Block {
  static constexpr int kAll = std::numeric_limits<int>::max();

  int rows = 1;
  int cols = kAll;

  static constexpr Block tensor() { return {kAll, kAll}; }
  static constexpr Block channel() { return {1, kAll}; }
  static constexpr Block group(int size) { return {1, size}; }

  // How many blocks cover a weight, down and across.
  [[nodiscard]] Shape grid(int weight_rows, int weight_cols) const {
    return {ceil_div(weight_rows, rows), ceil_div(weight_cols, cols)};
  }

  // Such as "groups of 128".
  [[nodiscard]] std::string describe() const;

  bool operator==(const Block&) const = default;
};

// A group size from a config, where -1 stands for the whole row.
std::optional<Block> find_group(const Config& config, std::string_view key);
// A block size from a config: [128, 128] or "128x128".
std::optional<Block> find_block(const Config& config, std::string_view key);

// Turns one value for each block, row-major, into the [groups, rows] of the canonical forms.
template <class T>
std::vector<T> spread_over_rows(const std::vector<T>& values, Block block, int rows, int cols) {
  constexpr int kTileRows = 16;  // keeps both sides of the transposition in cache
  const int num_groups = ceil_div(cols, block.cols);
  std::vector<T> spread(product(num_groups, rows));
  for (int first = 0, count = 0; first < rows; first += count) {
    count = std::min(kTileRows, rows - first);
    const T* sources[kTileRows];
    for (int i = 0; i < count; ++i) {
      sources[i] = &values[product((first + i) / block.rows, num_groups)];
    }
    for (int group = 0; group < num_groups; ++group) {
      T* out = &spread[product(group, rows) + first];
      for (int i = 0; i < count; ++i) out[i] = sources[i][group];
    }
  }
  return spread;
}

GroupScales group_scales(const std::vector<float>& values, Block block, int rows, int cols);

// A tensor's finite values, after which its pages are released. U8 stands for E8M0.
std::vector<float> read_scales(const StoredTensor& tensor);

// Checks that `tensor` holds one value for each block, ignoring dimensions of size 1.
void require_grid(const ModuleTensors& module, const StoredTensor& tensor, Block block);

// Takes a tensor with one scale for each block, row-major.
GroupScales take_block_scales(ModuleTensors& module, std::string_view suffix, Block block,
                              std::initializer_list<DType> dtypes = {DType::kF32, DType::kBF16,
                                                                     DType::kF16});

// Takes a tensor with one positive float.
float take_tensor_scale(ModuleTensors& module, std::string_view suffix);

// Sets each column's group from an I32 tensor, [cols], unless they are in their natural order.
void assign_groups(const StoredTensor& group_index, GroupScales& scales);

}  // namespace graft
