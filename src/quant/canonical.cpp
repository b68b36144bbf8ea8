#include "quant/canonical.h"

#include <fmt/format.h>

#include <limits>

namespace graft {
namespace {

// Calls value(code, index of the scale) for each column.
template <class Form, class Value>
void decode_row(const Form& form, int rows, int row, std::span<float> out, const Value& value) {
  for (int col = 0; col < static_cast<int>(out.size()); ++col) {
    out[col] = value(form.codes.at(row, col), product(form.scales.group_of(col), rows) + row);
  }
}

void decode(const DenseForm& form, int /*rows*/, int row, std::span<float> out) {
  const StoredTensor& tensor = form.tensor;
  widen(tensor.dtype, &tensor.bytes[product(row, out.size(), size_of(tensor.dtype))], out);
}

void decode(const AffineIntForm& form, int rows, int row, std::span<float> out) {
  decode_row(form, rows, row, out, [&](unsigned code, std::size_t i) {
    return static_cast<float>(static_cast<int>(code) - form.zeros[i]) * form.scales.values[i];
  });
}

void decode(const CodebookForm& form, int rows, int row, std::span<float> out) {
  decode_row(form, rows, row, out, [&](unsigned code, std::size_t i) {
    return form.table[code] * (form.scales.values[i] * form.tensor_scale);
  });
}

void decode(const Fp8Form& form, int rows, int row, std::span<float> out) {
  decode_row(form, rows, row, out, [&](unsigned code, std::size_t i) {
    return e4m3_to_float(static_cast<std::uint8_t>(code)) * form.scales.values[i];
  });
}

}  // namespace

CanonicalWeight dense_weight(const StoredTensor& tensor) {
  const auto is_valid = [](std::int64_t extent) {
    return extent > 0 && extent <= std::numeric_limits<int>::max();
  };
  if (tensor.shape.size() != 2 || !is_valid(tensor.shape[0]) || !is_valid(tensor.shape[1])) {
    tensor.fail(fmt::format("has shape {}, but a matrix is expected. Save the file again.",
                            format_shape(tensor.shape)));
  }
  tensor.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  tensor.require_finite();
  return {static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1]), DenseForm{tensor}};
}

CanonicalWeight dense_weight(int rows, int cols, std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  auto copy = FileBytes::adopt("memory", {bytes.begin(), bytes.end()});
  return {rows, cols, DenseForm{{"computed", DType::kF32, {rows, cols}, copy->bytes(), copy}}};
}

void dequantize_row(const CanonicalWeight& weight, int row, std::span<float> out) {
  std::visit([&](const auto& form) { decode(form, weight.rows, row, out.first(weight.cols)); },
             weight.form);
}

}  // namespace graft
