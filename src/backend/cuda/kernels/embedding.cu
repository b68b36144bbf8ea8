#include "backend/cuda/kernels/block_values.cuh"
#include "backend/cuda/kernels/embedding.h"

namespace graft::cuda {
namespace {

// Performs the same operations as dequantize_row, so the results are bit-identical.
GRAFT_DEVICE float table_value(const TableView& table, int row, int col) {
  const std::byte* stored = table.values + row * table.row_bytes;
  if (table.form == TableForm::kF32) return reinterpret_cast<const float*>(stored)[col];
  if (table.form == TableForm::kF16 || table.form == TableForm::kBf16) {
    const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(stored)[col];
    return table.form == TableForm::kF16 ? half_to_float(bits) : bf16_to_float(bits);
  }
  const unsigned first_bit = col * table.bits;
  const std::uint32_t word = reinterpret_cast<const std::uint32_t*>(stored)[first_bit / 32];
  const std::uint32_t code = word >> first_bit % 32 & ((1U << table.bits) - 1);
  const int group = table.group_of_column ? table.group_of_column[col] : col / table.group_size;
  const std::size_t index = static_cast<std::size_t>(group) * table.rows + row;
  const float scale = table.scales[index];
  if (table.form == TableForm::kFp8) return e4m3_to_float(code) * scale;
  if (table.form == TableForm::kCodebook) {
    return table.codebook[code] * (scale * table.tensor_scale);
  }
  return static_cast<float>(static_cast<int>(code) - table.zeros[index]) * scale;
}

template <class Table>
GRAFT_DEVICE int token_of_block(const EmbedArgs<Table>& args) {
  const int token = args.tokens[blockIdx.x];
  return token < 0 ? args.token_slots[~token] : token;
}

}  // namespace

GRAFT_KERNEL(kMaxEmbedThreads) embed_tokens(const EmbedArgs<TableView> args) {
  const int col = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  if (col >= args.table.cols) return;
  args.out[std::size_t{blockIdx.x} * args.table.cols + col] =
      table_value(args.table, token_of_block(args), col);
}

GRAFT_KERNEL(kMaxEmbedThreads) embed_blocks(const EmbedArgs<WeightView> args) {
  const WeightView& table = args.table;
  const int octet = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
  if (octet * kOctet >= table.cols) return;
  float values[kOctet];
  decode_blocks(table, token_of_block(args), octet, values);
  float* out = args.out + std::size_t{blockIdx.x} * table.cols;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int col = octet * kOctet + i;
    out[table.order == nullptr ? col : table.order[col]] = values[i];
  }
}

}  // namespace graft::cuda
