#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

// GGUF's quantized types. A row is a sequence of blocks, each with its own scales and codes. Every
// type is a case of one formula, for a column in group g of its block:
//
//   W = (scale * group_scales[g]) * level(code) - minimum * group_minimums[g]
//
// A block of 32 columns is one group, whose multipliers are 1.

namespace graft {

// The values are the file format's.
enum class BlockType : std::uint8_t {
  kQ40 = 2,
  kQ41 = 3,
  kQ50 = 6,
  kQ51 = 7,
  kQ80 = 8,
  kQ2K = 10,
  kQ3K = 11,
  kQ4K = 12,
  kQ5K = 13,
  kQ6K = 14,
  kIq4Nl = 20,
  kIq4Xs = 23,
  kMxfp4 = 39,
  // Not one of GGUF's: torchao's int4, in Q4_1's layout but with BF16 fields and a zero point of 8.
  kInt4Bf16 = 255,
};

// Whether a block's scale and minimum are BF16 values, and not F16.
constexpr bool needs_bf16_factors(BlockType type) {
  return type == BlockType::kMxfp4 || type == BlockType::kInt4Bf16;
}

inline constexpr int kMaxBlockCols = 256;
inline constexpr int kMaxBlockGroups = 16;

struct UnpackedBlock {
  float scale;    // an F16 or BF16 value
  float minimum;  // likewise; 0 in a type without minimums
  std::array<std::int8_t, kMaxBlockGroups> group_scales;
  std::array<std::uint8_t, kMaxBlockGroups> group_minimums;
  std::array<std::uint8_t, kMaxBlockCols> codes;  // in column order, below 2^bits
};

struct BlockScheme {
  BlockType type;
  std::string_view name;  // such as "Q4_K"
  int block_cols;         // 32 or 256
  int block_bytes;
  int group_cols;  // 16 or 32
  int bits;
  int zero;  // level(code) is code - zero, unless there is a table
  bool has_minimums;
  const std::int8_t* table;  // null, or the 16 levels
  int scale_offset;          // of the block's scale, which its minimum follows
  // Writes the codes and the multipliers. Call unpack() instead.
  void (*unpack_fields)(const std::uint8_t* block, UnpackedBlock& out);

  [[nodiscard]] bool is_in_gguf() const { return type != BlockType::kInt4Bf16; }
  [[nodiscard]] int groups_per_block() const { return block_cols / group_cols; }
  [[nodiscard]] int level(unsigned code) const {
    return table != nullptr ? table[code] : static_cast<int>(code) - zero;
  }

  // Entries of `out` past the block's groups and columns are left as they are.
  void unpack(const std::byte* block, UnpackedBlock& out) const;
  // Writes the values of out.size() / block_cols blocks.
  void dequantize(const std::byte* blocks, std::span<float> out) const;
  // Whether no code could give a NaN or an infinity under the scales of these blocks.
  [[nodiscard]] bool are_finite(std::span<const std::byte> blocks) const;
};

std::span<const BlockScheme> block_schemes();
const BlockScheme& scheme_of(BlockType type);

}  // namespace graft
