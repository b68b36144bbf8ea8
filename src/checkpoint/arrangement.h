#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "checkpoint/stored_tensor.h"

// Some containers store a tensor differently from Hugging Face: permuted, transposed, shifted or in
// pieces. The functions here describe the original without reading a value, and may be composed.
// restored() computes it when it is needed, and nothing keeps the result.

namespace graft {

// A permutation: for each index of the original, the index at which it is stored.
using Order = std::vector<std::int32_t>;

struct Arrangement {
  // Computes the original's bytes. Null if the tensor's own bytes are those.
  std::function<std::vector<std::byte>()> restore;
  std::size_t stored_bytes = 0;  // in the files
  // As in BlockForm. The columns of a block cannot be moved without rounding it again.
  std::vector<std::int32_t> column_order;
  // A module whose rows are stored in two block types cannot be one packed matrix, so it becomes
  // the modules "<name>.0" and "<name>.1". Their weights have here the index of each row in the
  // whole.
  std::vector<std::int32_t> rows_in_whole;
};

// The tensor with its original bytes, which is `tensor` itself if it has no arrangement or no
// values.
StoredTensor restored(const StoredTensor& tensor);

// These throw CheckpointError if the tensor's shape does not fit.

// Along the first axis, for any type.
StoredTensor reorder_rows(const StoredTensor& tensor, Order order);
// For a matrix. It must be the last step if the matrix has blocks.
StoredTensor reorder_columns(const StoredTensor& matrix, const Order& order);
// Concatenates along the first axis. Parts of different types give F32.
StoredTensor join_rows(const StoredTensor& first, const StoredTensor& second);
// Swaps the last two axes. Blocks give F32.
StoredTensor swap_last_axes(const StoredTensor& tensor);
// Applies `function`, if it is not null, to each value, and gives F32.
StoredTensor map_values(const StoredTensor& tensor, float (*function)(float) = nullptr);
// `shape` must have as many values as the tensor. Blocks give F32.
StoredTensor reshaped(StoredTensor tensor, Shape shape);

// The rows of q_proj or k_proj, where RoPE's pairs are stored as neighbours and the original has
// them in the two halves of each head. Empty unless the rows make heads of an even size.
Order paired_rows_order(std::int64_t num_rows, int num_heads);

}  // namespace graft
