#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/kernels/matmul.h"

namespace graft::cuda {

enum class TableForm : std::uint8_t { kF32, kF16, kBf16, kAffineInt, kCodebook, kFp8 };

// An embedding table in its canonical form. The members from `bits` on are for quantized ones.
struct TableView {
  TableForm form = TableForm::kF32;
  const std::byte* values = nullptr;  // values or codes, row-major
  std::size_t row_bytes = 0;
  int rows = 0;
  int cols = 0;
  int bits = 0;
  int group_size = 0;
  const std::int32_t* group_of_column = nullptr;  // null if groups are consecutive
  const float* scales = nullptr;                  // [groups, rows]
  const std::uint8_t* zeros = nullptr;            // likewise
  const float* codebook = nullptr;
  float tensor_scale = 1.0F;
};

inline constexpr int kMaxEmbedThreads = 256;

// Arguments of embed_tokens, in which each thread writes one column of a TableView, and of
// embed_blocks, in which it writes an octet of a WeightView. blockIdx.x is the token.
template <class Table>
struct EmbedArgs {
  Table table;
  const std::int32_t* tokens;  // a negative entry means token_slots[~token]
  const std::int32_t* token_slots;
  float* out;
};

}  // namespace graft::cuda
