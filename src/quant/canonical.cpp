#include "quant/canonical.h"

#include <fmt/format.h>

#include <cstring>
#include <limits>

namespace graft {
namespace {

template <class Form>
constexpr bool kHasStoredRows = std::is_same_v<Form, DenseForm> || std::is_same_v<Form, BlockForm>;

// Calls value(code, index of the scale) for each column.
template <class Form, class Value>
void decode_row(const Form& form, int rows, int row, std::span<float> out, const Value& value) {
  const Codes& codes = form.codes;
  const int cols = static_cast<int>(out.size());
  for (int col = 0, index = 0; col < cols; ++index) {
    std::uint32_t word = codes.word(row, index);
    for (int bit = 0; bit < 32 && col < cols; bit += codes.bits, word >>= codes.bits, ++col) {
      const unsigned code = word & ((1U << codes.bits) - 1);
      out[col] = value(code, product(form.scales.group_of(col), rows) + row);
    }
  }
}

void decode(const DenseForm& form, int /*rows*/, int row, std::span<float> out) {
  const StoredTensor& tensor = form.tensor;
  widen(tensor.dtype, &tensor.bytes[product(row, out.size(), size_of(tensor.dtype))], out);
}

void decode(const BlockForm& form, int /*rows*/, int row, std::span<float> out) {
  form.decode(form.row(row), out);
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

// From [groups, rows] to [groups, count].
template <class T>
void keep_rows(std::vector<T>& values, int rows, int first, int count, int step) {
  std::vector<T> kept;
  kept.reserve(values.size() / rows * count);
  for (std::size_t start = first; start < values.size(); start += rows) {
    for (int i = 0; i < count; ++i) kept.push_back(values[start + product(i, step)]);
  }
  values = std::move(kept);
}

// A view if the rows are consecutive, and otherwise a copy.
StoredTensor select_rows(const StoredTensor& matrix, int first, int count, int step) {
  StoredTensor rows = slice(matrix, first, count);
  if (step == 1 || !matrix.has_values) return rows;
  std::vector<std::byte> bytes;
  bytes.reserve(rows.bytes.size());
  const std::size_t row_bytes = rows.bytes.size() / count;
  for (int i = 0; i < count; ++i) {
    const auto row = matrix.bytes.subspan((first + product(i, step)) * row_bytes, row_bytes);
    bytes.insert(bytes.end(), row.begin(), row.end());
  }
  rows.file = FileBytes::adopt(matrix.file->name(), std::move(bytes));
  rows.bytes = rows.file->bytes();
  return rows;
}

template <class Element>
std::vector<std::byte> transposed_bytes(const std::byte* in, int rows, int cols) {
  std::vector<std::byte> out(product(rows, cols, sizeof(Element)));
  std::byte* next = out.data();
  for (int col = 0; col < cols; ++col) {
    for (int row = 0; row < rows; ++row, next += sizeof(Element)) {
      std::memcpy(next, in + (product(row, cols) + col) * sizeof(Element), sizeof(Element));
    }
  }
  return out;
}

void require_matrix(const StoredTensor& tensor) {
  const auto is_valid = [](std::int64_t extent) {
    return extent > 0 && extent <= std::numeric_limits<int>::max() / 4;
  };
  if (tensor.shape.size() != 2 || !is_valid(tensor.shape[0]) || !is_valid(tensor.shape[1])) {
    tensor.fail(fmt::format("has shape {}, but a matrix is expected. Save the file again.",
                            format_shape(tensor.shape)));
  }
}

}  // namespace

void BlockForm::decode(const std::byte* stored_row, std::span<float> out) const {
  if (column_order.empty()) return scheme().dequantize(stored_row, out);
  std::vector<float> values(out.size());
  scheme().dequantize(stored_row, values);
  for (std::size_t col = 0; col < values.size(); ++col) out[column_order[col]] = values[col];
}

const StoredTensor* CanonicalWeight::stored_rows() const {
  if (const auto* dense = std::get_if<DenseForm>(&form)) return &dense->tensor;
  if (const auto* blocks = std::get_if<BlockForm>(&form)) return &blocks->tensor;
  return nullptr;
}

CanonicalWeight block_weight(const StoredTensor& tensor, std::vector<std::int32_t> column_order) {
  require_matrix(tensor);
  tensor.require_finite();
  const auto num_blocks = static_cast<int>(tensor.shape[1] / tensor.blocks->block_bytes);
  return {static_cast<int>(tensor.shape[0]), num_blocks * tensor.blocks->block_cols,
          BlockForm{tensor, std::move(column_order)}};
}

CanonicalWeight dense_weight(const StoredTensor& tensor) {
  require_matrix(tensor);
  tensor.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  tensor.require_finite();
  return {static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1]), DenseForm{tensor}};
}

CanonicalWeight dense_weight(int rows, int cols, std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  auto copy = FileBytes::adopt("memory", {bytes.begin(), bytes.end()});
  return {rows, cols, DenseForm{{"computed", DType::kF32, {rows, cols}, copy->bytes(), copy}}};
}

CanonicalWeight transpose_of(const CanonicalWeight& weight) {
  if (!weight.is_dense()) {
    std::vector<float> values(product(weight.rows, weight.cols));
    for (int row = 0; row < weight.rows; ++row) {
      dequantize_row(weight, row, std::span(values).subspan(product(row, weight.cols)));
    }
    return transpose_of(dense_weight(weight.rows, weight.cols, values));
  }
  StoredTensor tensor = std::get<DenseForm>(weight.form).tensor;
  const auto transpose =
      tensor.dtype == DType::kF32 ? transposed_bytes<float> : transposed_bytes<std::uint16_t>;
  tensor.file =
      FileBytes::adopt("memory", transpose(tensor.bytes.data(), weight.rows, weight.cols));
  tensor.bytes = tensor.file->bytes();
  tensor.shape = {weight.cols, weight.rows};
  return {weight.cols, weight.rows, DenseForm{std::move(tensor)}};
}

void dequantize_row(const CanonicalWeight& weight, int row, std::span<float> out) {
  std::visit([&](const auto& form) { decode(form, weight.rows, row, out.first(weight.cols)); },
             weight.form);
}

std::size_t resident_bytes(const CanonicalWeight& weight) {
  return std::visit(
      [&]<class Form>(const Form& form) -> std::size_t {
        if constexpr (kHasStoredRows<Form>) {
          return form.tensor.file->is_mapped() ? 0 : form.tensor.bytes.size();
        } else {
          return product(weight.rows, weight.cols, form.codes.bits) / 8 +
                 form.scales.values.size() * sizeof(float);
        }
      },
      weight.form);
}

void release_file_pages(const CanonicalWeight& weight, int begin, int end) {
  if (const StoredTensor* tensor = weight.stored_rows()) {
    const std::size_t row_bytes = tensor->bytes.size() / weight.rows;
    tensor->file->release(tensor->bytes.subspan(begin * row_bytes, (end - begin) * row_bytes));
  }
}

void release_rows_up_to(const CanonicalWeight& weight, int row) {
  constexpr int kRowsPerRelease = 2048;
  if ((row + 1) % kRowsPerRelease == 0 || row + 1 == weight.rows) {
    release_file_pages(weight, row / kRowsPerRelease * kRowsPerRelease, row + 1);
  }
}

CanonicalWeight rows_of(CanonicalWeight weight, int first, int count, int step) {
  if (count == weight.rows) return weight;
  std::visit(
      [&]<class Form>(Form& form) {
        if constexpr (kHasStoredRows<Form>) {
          form.tensor = select_rows(form.tensor, first, count, step);
        } else {
          if (form.codes.data == nullptr) return;  // read from headers alone
          form.codes.data += product(first, form.codes.row_stride_bytes);
          form.codes.row_stride_bytes *= step;
          keep_rows(form.scales.values, weight.rows, first, count, step);
        }
        if constexpr (std::is_same_v<Form, AffineIntForm>) {
          keep_rows(form.zeros, weight.rows, first, count, step);
        }
      },
      weight.form);
  weight.rows = count;
  return weight;
}

}  // namespace graft
