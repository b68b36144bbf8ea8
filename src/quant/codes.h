#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "quant/canonical.h"

// Conversions from checkpoints' packings to canonical Codes. Callers check shapes first. A tensor's
// pages are released once they are copied, or once the last view of them is gone.

namespace graft {

// Uninitialized memory for a weight's codes.
std::shared_ptr<std::uint8_t[]> allocate_codes(std::size_t size_bytes);

// Codes in memory of their own, row after row, for the caller to fill.
class CodeBuffer {
 public:
  // `bits` is 4 or 8.
  CodeBuffer(int rows, int cols, int bits);

  // At 4 bits, an even column is in the low half of its byte.
  [[nodiscard]] std::uint8_t* row(int index) { return &bytes_[product(index, row_bytes_)]; }
  // Packs a row that is given as one code to a byte.
  void set_row(int index, std::span<const std::uint8_t> codes);

  [[nodiscard]] Codes codes() const;

 private:
  int bits_;
  std::size_t row_bytes_;
  std::shared_ptr<std::uint8_t[]> bytes_;
};

// The same codes in memory of their own.
Codes copy_of(const Codes& codes, int rows, int cols);

// A two-dimensional tensor of little-endian words whose rows or columns are bit streams: field i
// starts at bit i * bits, and may cross from one word into the next.
struct BitStreams {
  enum class Along { kRows, kColumns };

  const StoredTensor& tensor;
  int bits;  // 1 to 8
  Along along;
  // Whether each word instead holds only whole fields, and leaves its top bits unused.
  bool has_padded_words = false;

  // Writes the first out.size() fields of stream `index`.
  void unpack(int index, std::span<std::uint8_t> out) const;
};

// How many words of `dtype` a bit stream of `count` fields takes.
std::int64_t num_words(std::int64_t count, int bits, DType dtype = DType::kI32);

// Stream n is output row n. 4- and 8-bit fields in whole words are viewed in place.
Codes codes_of(const BitStreams& streams, int rows, int cols);

// Converts a matrix of signed bytes to unsigned 8-bit codes by adding kSignedOffset.
constexpr std::uint8_t kSignedOffset = 128;
Codes codes_of_signed_bytes(const StoredTensor& tensor, int rows, int cols);

}  // namespace graft
