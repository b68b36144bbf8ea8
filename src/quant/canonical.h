#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "base/arithmetic.h"
#include "base/small_floats.h"
#include "checkpoint/stored_tensor.h"

// Canonical weights: the five forms to which every checkpoint format converts losslessly. A weight
// is W[n, k]: `rows` outputs by `cols` inputs.

namespace graft {

// A matrix of 4- or 8-bit codes. Each row is a sequence of little-endian 32-bit words, and a word
// holds 8 or 4 consecutive inputs, the first in its lowest bits. The strides let this be a view of
// a file, whether that stores [rows, words] or [words, rows]. The last word of a row must be
// readable whole; what it holds past `cols` does not matter.
struct Codes {
  int bits = 4;
  const std::byte* data = nullptr;
  std::size_t row_stride_bytes = 0;
  std::size_t word_stride_bytes = 0;
  std::shared_ptr<const void> owner;  // keeps `data` alive

  [[nodiscard]] int codes_per_word() const { return 32 / bits; }

  [[nodiscard]] std::uint32_t word(int row, int index) const {
    return load_unaligned<std::uint32_t>(data + product(row, row_stride_bytes) +
                                         product(index, word_stride_bytes));
  }

  [[nodiscard]] unsigned at(int row, int col) const {
    const int shift = col % codes_per_word() * bits;
    return (word(row, col / codes_per_word()) >> shift) & ((1U << bits) - 1);
  }
};

// One finite scale, of either sign, for each row and group of columns.
struct GroupScales {
  // At least 1. The last group may be short; `cols` or more makes one group.
  int group_size = 0;
  // Empty if column k is in group k / group_size. Otherwise each column's group, within range.
  std::vector<std::int32_t> group_of_column;
  std::vector<float> values;  // [groups, rows]

  [[nodiscard]] int group_of(int col) const {
    return group_of_column.empty() ? col / group_size : group_of_column[col];
  }
};

// W = (code - zero) * scale. Codes are unsigned, so signed formats add an offset to both. Formats
// of up to 4 bits use 4-bit codes, and wider ones 8-bit codes.
struct AffineIntForm {
  Codes codes;
  GroupScales scales;
  std::vector<std::uint8_t> zeros;  // [groups, rows]
};

// W = table[code] * scale * tensor_scale, with 4-bit codes.
struct CodebookForm {
  Codes codes;
  GroupScales scales;
  std::array<float, 16> table{};
  float tensor_scale = 1.0F;
};

// W = E4M3(code) * scale, with no NaN among the codes. A block's scale is repeated for its rows.
struct Fp8Form {
  Codes codes;
  GroupScales scales;
};

// Finite F16, BF16 or F32 values, [rows, cols].
struct DenseForm {
  StoredTensor tensor;
};

// Rows of GGUF blocks as they are stored, with finite scales. base/block_types.h defines W.
struct BlockForm {
  StoredTensor tensor;  // [rows, bytes]
  // Empty, or for each stored column the input that it multiplies.
  std::vector<std::int32_t> column_order;

  [[nodiscard]] const BlockScheme& scheme() const { return *tensor.blocks; }
  [[nodiscard]] const std::byte* row(int index) const {
    return &tensor.bytes[product(index, tensor.shape[1])];
  }
  // Writes the values of a row, or of a copy of it, in the order of the inputs.
  void decode(const std::byte* stored_row, std::span<float> out) const;
};

struct CanonicalWeight {
  int rows = 0;
  int cols = 0;
  std::variant<DenseForm, AffineIntForm, CodebookForm, Fp8Form, BlockForm> form;

  [[nodiscard]] bool is_dense() const { return std::holds_alternative<DenseForm>(form); }
  // The tensor whose rows are those of a dense or block weight. Null for the other forms.
  [[nodiscard]] const StoredTensor* stored_rows() const;
};

// A dense weight over a two-dimensional tensor, whose type and values are checked.
CanonicalWeight dense_weight(const StoredTensor& tensor);

// A weight over a two-dimensional tensor of blocks, whose scales are checked.
CanonicalWeight block_weight(const StoredTensor& tensor,
                             std::vector<std::int32_t> column_order = {});

// A dense F32 weight that owns a copy of `values`, [rows, cols].
CanonicalWeight dense_weight(int rows, int cols, std::span<const float> values);

// `count` rows of a weight, `step` apart from `first` on, sharing its codes.
CanonicalWeight rows_of(CanonicalWeight weight, int first, int count, int step = 1);

// A dense weight that owns its values. They keep a dense weight's type, and are otherwise F32.
CanonicalWeight transpose_of(const CanonicalWeight& weight);

// The definition of every form: writes the `cols` values of one row.
void dequantize_row(const CanonicalWeight& weight, int row, std::span<float> out);

// The memory that the weight holds itself, as opposed to viewing it in a mapped file.
std::size_t resident_bytes(const CanonicalWeight& weight);

// Drops rows [begin, end) of a dense or block weight in a mapped file from this process's resident
// memory. They stay readable.
void release_file_pages(const CanonicalWeight& weight, int begin, int end);
// A packer calls this after each row, so that a large weight is never resident twice.
void release_rows_up_to(const CanonicalWeight& weight, int row);

}  // namespace graft
