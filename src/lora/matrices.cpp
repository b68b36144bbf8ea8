#include "lora/matrices.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/arithmetic.h"

namespace graft {
namespace {

StoredTensor owning(const StoredTensor& tensor, DType dtype, Shape shape,
                    std::span<const std::byte> bytes) {
  auto copy = FileBytes::adopt(tensor.file->name(), {bytes.begin(), bytes.end()});
  return {tensor.name, dtype, std::move(shape), copy->bytes(), copy};
}

// A matrix of the given shape whose element at (row, col) is value(row, col).
template <class Value>
StoredTensor tabulate(const StoredTensor& tensor, std::int64_t rows, std::int64_t cols,
                      const Value& value) {
  std::vector<float> values(product(rows, cols));
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t col = 0; col < cols; ++col) values[row * cols + col] = value(row, col);
  }
  return with_values(tensor, {rows, cols}, values);
}

}  // namespace

StoredTensor with_values(const StoredTensor& tensor, Shape shape, std::span<const float> values) {
  return owning(tensor, DType::kF32, std::move(shape), std::as_bytes(values));
}

StoredTensor detached(const StoredTensor& tensor) {
  if (tensor.bytes.size() == tensor.file->bytes().size()) return tensor;
  return owning(tensor, tensor.dtype, tensor.shape, tensor.bytes);
}

StoredTensor transposed(const StoredTensor& tensor, float factor) {
  const std::vector<float> values = tensor.to_floats();
  const std::int64_t width = tensor.shape[1];
  return tabulate(tensor, width, tensor.shape[0],
                  [&](auto row, auto col) { return values[col * width + row] * factor; });
}

StoredTensor shifted(const StoredTensor& tensor, float addend) {
  std::vector<float> values = tensor.to_floats();
  for (float& value : values) value += addend;
  return with_values(tensor, tensor.shape, values);
}

StoredTensor block_diagonal(const StoredTensor& tensor, int num_blocks) {
  const std::vector<float> values = tensor.to_floats();
  const std::int64_t height = tensor.shape[0] / num_blocks;
  const std::int64_t width = tensor.shape[1];
  return tabulate(tensor, tensor.shape[0], width * num_blocks, [&](auto row, auto col) {
    return row / height == col / width ? values[row * width + col % width] : 0.0F;
  });
}

StoredTensor repeat_columns(const StoredTensor& tensor, int times, float factor) {
  const std::vector<float> values = tensor.to_floats();
  const std::int64_t width = tensor.shape[1];
  return tabulate(tensor, tensor.shape[0], width * times,
                  [&](auto row, auto col) { return values[row * width + col / times] * factor; });
}

StoredTensor select_rows(const StoredTensor& tensor, std::span<const int> rows) {
  const std::vector<float> values = tensor.to_floats();
  const std::int64_t width = tensor.shape[1];
  return tabulate(tensor, std::ssize(rows), width,
                  [&](auto row, auto col) { return values[rows[row] * width + col]; });
}

StoredTensor side_by_side(std::span<const StoredTensor> tensors) {
  const bool share_dtype = std::ranges::all_of(
      tensors, [&](const StoredTensor& tensor) { return tensor.dtype == tensors[0].dtype; });
  std::vector<StoredTensor> parts;
  Shape shape = {tensors[0].shape[0], 0};
  for (const StoredTensor& tensor : tensors) {
    parts.push_back(share_dtype ? tensor : with_values(tensor, tensor.shape, tensor.to_floats()));
    shape[1] += tensor.shape[1];
  }
  std::vector<std::byte> bytes;
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    for (const StoredTensor& part : parts) {
      const std::size_t row_bytes = part.bytes.size() / shape[0];
      const auto line = part.bytes.subspan(row * row_bytes, row_bytes);
      bytes.insert(bytes.end(), line.begin(), line.end());
    }
  }
  return owning(parts[0], parts[0].dtype, std::move(shape), bytes);
}

bool is_same_view(const StoredTensor& a, const StoredTensor& b) {
  return a.bytes.data() == b.bytes.data() && a.dtype == b.dtype && a.shape == b.shape;
}

StoredTensor rescaled(const StoredTensor& tensor, std::span<const float> row_divisors,
                      std::span<const float> column_factors) {
  // Rebasing runs every tensor through here, so each row is converted and scaled while in cache.
  const std::size_t rows = tensor.shape[0];
  const std::size_t cols = tensor.num_elements() / rows;
  std::vector<float> line(cols);
  const auto line_bytes = std::as_bytes(std::span(line));
  std::vector<std::byte> bytes;
  bytes.reserve(rows * line_bytes.size());
  for (std::size_t row = 0; row < rows; ++row) {
    widen(tensor.dtype, &tensor.bytes[row * cols * size_of(tensor.dtype)], line);
    std::ranges::transform(line, column_factors, line.begin(), std::multiplies<>());
    if (!row_divisors.empty()) {
      const float divisor = row_divisors[row];
      for (float& value : line) value /= divisor;
    }
    bytes.insert(bytes.end(), line_bytes.begin(), line_bytes.end());
  }
  auto file = FileBytes::adopt(tensor.file->name(), std::move(bytes));
  return {tensor.name, DType::kF32, tensor.shape, file->bytes(), file};
}

}  // namespace graft
