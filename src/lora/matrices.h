#pragma once

#include <span>
#include <vector>

#include "checkpoint/stored_tensor.h"

// Transformations of an adapter's tensors at load time. Each result is F32, and keeps the name and
// file name of `tensor` for errors. Inputs must be plain floats of a suitable shape.

namespace graft {

StoredTensor with_values(const StoredTensor& tensor, Shape shape, std::span<const float> values);

// The same tensor in its own dtype, copied so that it does not keep the rest of its file in memory.
StoredTensor detached(const StoredTensor& tensor);

// factor * the transpose
StoredTensor transposed(const StoredTensor& tensor, float factor = 1.0F);

// Adds `addend` to every value.
StoredTensor shifted(const StoredTensor& tensor, float addend);

// Splits the rows into `num_blocks` equal blocks, and builds the block-diagonal matrix of them.
StoredTensor block_diagonal(const StoredTensor& tensor, int num_blocks);

// Repeats each value `times` along its row, multiplied by `factor`.
StoredTensor repeat_columns(const StoredTensor& tensor, int times, float factor);

StoredTensor select_rows(const StoredTensor& tensor, std::span<const int> rows);

// Joins matrices side by side. The result keeps their dtype if they share one.
StoredTensor side_by_side(std::span<const StoredTensor> tensors);

// Whether both are the same bytes in memory, read in the same way.
bool is_same_view(const StoredTensor& a, const StoredTensor& b);

// Divides row n by row_divisors[n] and multiplies column k by column_factors[k]. An empty list
// changes nothing. A vector counts as one column.
StoredTensor rescaled(const StoredTensor& tensor, std::span<const float> row_divisors,
                      std::span<const float> column_factors);

}  // namespace graft
