#include "checkpoint/arrangement.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace graft {
namespace {

using Bytes = std::vector<std::byte>;

StoredTensor arranged(StoredTensor tensor, std::function<Bytes()> restore,
                      std::size_t more_stored_bytes = 0) {
  tensor.arrangement = std::make_shared<const Arrangement>(
      Arrangement{std::move(restore), tensor.stored_bytes() + more_stored_bytes});
  return tensor;
}

// `source` is a sequence of matrices of order.size() items each. Permutes the items of each.
Bytes gathered(const StoredTensor& source, const Order& order, std::size_t num_matrices) {
  const StoredTensor from = restored(source);
  const std::size_t item_bytes = from.bytes.size() / num_matrices / order.size();
  Bytes bytes(from.bytes.size());
  std::byte* next = bytes.data();
  for (std::size_t matrix = 0; matrix < num_matrices; ++matrix) {
    for (const std::int32_t item : order) {
      std::memcpy(next, &from.bytes[(matrix * order.size() + item) * item_bytes], item_bytes);
      next += item_bytes;
    }
  }
  from.release();
  return bytes;
}

void require_fit(bool fits, const StoredTensor& tensor) {
  if (fits) return;
  tensor.fail(fmt::format("has shape {}, which does not fit the model's other sizes. Check that "
                          "the config belongs to these weights.",
                          format_shape(tensor.value_shape())),
              Fault::kConfigMismatch);
}

}  // namespace

StoredTensor restored(const StoredTensor& tensor) {
  if (!tensor.has_values || !tensor.arrangement || !tensor.arrangement->restore) return tensor;
  StoredTensor plain = tensor;
  plain.arrangement = nullptr;
  plain.file = FileBytes::adopt(tensor.file->name(), tensor.arrangement->restore());
  plain.bytes = plain.file->bytes();
  if (const auto& order = tensor.arrangement->column_order; !order.empty()) {
    plain.arrangement =
        std::make_shared<const Arrangement>(Arrangement{nullptr, tensor.stored_bytes(), order});
  }
  return plain;
}

StoredTensor reorder_rows(const StoredTensor& tensor, Order order) {
  require_fit(!order.empty() && !tensor.shape.empty() && tensor.shape[0] == std::ssize(order),
              tensor);
  return arranged(tensor,
                  [tensor, order = std::move(order)] { return gathered(tensor, order, 1); });
}

StoredTensor reorder_columns(const StoredTensor& matrix, const Order& order) {
  const Shape shape = matrix.value_shape();
  require_fit(shape.size() == 2 && shape[0] > 0 && shape[1] > 0 && shape[1] == std::ssize(order),
              matrix);
  if (matrix.blocks == nullptr) {
    return arranged(matrix, [matrix, order] { return gathered(matrix, order, matrix.shape[0]); });
  }
  Arrangement arrangement = matrix.arrangement ? *matrix.arrangement : Arrangement();
  arrangement.stored_bytes = matrix.stored_bytes();
  arrangement.column_order.resize(order.size());
  for (int col = 0; col < std::ssize(order); ++col) arrangement.column_order[order[col]] = col;
  StoredTensor result = matrix;
  result.arrangement = std::make_shared<const Arrangement>(std::move(arrangement));
  return result;
}

StoredTensor join_rows(const StoredTensor& first, const StoredTensor& second) {
  if (first.dtype != second.dtype || first.blocks != second.blocks) {
    return join_rows(map_values(first), map_values(second));
  }
  require_fit(first.shape.size() > (first.blocks != nullptr ? 1U : 0U) &&
                  first.shape.size() == second.shape.size() &&
                  std::equal(first.shape.begin() + 1, first.shape.end(), second.shape.begin() + 1),
              second);
  const auto join = [first, second] {
    Bytes bytes;
    for (const StoredTensor& part : {restored(first), restored(second)}) {
      bytes.insert(bytes.end(), part.bytes.begin(), part.bytes.end());
      part.release();
    }
    return bytes;
  };
  StoredTensor joined = arranged(first, join, second.stored_bytes());
  joined.shape[0] += second.shape[0];
  return joined;
}

StoredTensor swap_last_axes(const StoredTensor& tensor) {
  if (tensor.blocks != nullptr) return swap_last_axes(map_values(tensor));
  const std::size_t rank = tensor.shape.size();
  require_fit(rank >= 2 && tensor.num_elements() > 0, tensor);
  const std::int64_t height = tensor.shape[rank - 2];
  const std::int64_t width = tensor.shape[rank - 1];
  require_fit(height * width <= std::numeric_limits<std::int32_t>::max(), tensor);
  StoredTensor swapped = arranged(tensor, [=] {
    Order order(height * width);
    for (int i = 0; i < std::ssize(order); ++i) {
      order[i] = static_cast<std::int32_t>(i % height * width + i / height);
    }
    return gathered(tensor, order, tensor.num_elements() / order.size());
  });
  std::swap(swapped.shape[rank - 2], swapped.shape[rank - 1]);
  return swapped;
}

StoredTensor map_values(const StoredTensor& tensor, float (*function)(float)) {
  StoredTensor mapped = arranged(tensor, [tensor, function] {
    std::vector<float> values = tensor.to_floats();
    tensor.release();
    if (function != nullptr) std::ranges::transform(values, values.begin(), function);
    const auto bytes = std::as_bytes(std::span(values));
    return Bytes(bytes.begin(), bytes.end());
  });
  mapped.shape = tensor.value_shape();
  mapped.dtype = DType::kF32;
  mapped.blocks = nullptr;
  return mapped;
}

StoredTensor reshaped(StoredTensor tensor, Shape shape) {
  if (tensor.blocks != nullptr) tensor = map_values(tensor);
  tensor.shape = std::move(shape);
  return tensor;
}

Order paired_rows_order(std::int64_t num_rows, int num_heads) {
  if (num_heads < 1 || num_rows > std::numeric_limits<std::int32_t>::max() ||
      num_rows % (std::int64_t{2} * num_heads) != 0) {
    return {};
  }
  const auto half = static_cast<int>(num_rows / num_heads / 2);
  Order order(num_rows);
  for (int row = 0; row < num_rows; ++row) {
    const int channel = row % (2 * half);
    order[row] = row - channel + channel % half * 2 + channel / half;
  }
  return order;
}

}  // namespace graft
