#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "quant/canonical.h"

// Seeded weights of every canonical form, for the kernels' tests and benchmarks.

namespace graft::test {

using Random = std::mt19937_64;

enum class Form { kF32, kF16, kBf16, kInt4, kInt4Symmetric, kInt8, kE2M1, kCodebook, kFp8 };

inline constexpr std::array kAllForms = {Form::kF32,  Form::kF16,           Form::kBf16,
                                         Form::kInt4, Form::kInt4Symmetric, Form::kInt8,
                                         Form::kE2M1, Form::kCodebook,      Form::kFp8};

inline const char* name_of(Form form) {
  constexpr std::array kNames = {"f32",  "f16",  "bf16",     "int4", "int4_symmetric",
                                 "int8", "e2m1", "codebook", "fp8"};
  return kNames.at(static_cast<std::size_t>(form));
}

// Uniform in [-1, 1).
inline std::vector<float> random_floats(std::size_t count, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() >> 40) * 0x1p-23F - 1.0F;
  return values;
}

inline CanonicalWeight random_dense(Form form, int rows, int cols, Random& random) {
  const std::vector<float> values = random_floats(product(rows, cols), random);
  if (form == Form::kF32) return dense_weight(rows, cols, values);
  std::vector<std::uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(), form == Form::kF16 ? float_to_f16 : float_to_bf16);
  const auto bytes = std::as_bytes(std::span(halves));
  const auto file = FileBytes::adopt("random", {bytes.begin(), bytes.end()});
  const DType dtype = form == Form::kF16 ? DType::kF16 : DType::kBF16;
  return dense_weight({"random", dtype, {rows, cols}, file->bytes(), file});
}

// Any bytes are valid codes and multipliers. The scales make weights of about 1 at most.
inline CanonicalWeight random_blocks(const BlockScheme& scheme, int rows, int cols,
                                     Random& random) {
  const std::int64_t row_bytes = std::int64_t{cols} / scheme.block_cols * scheme.block_bytes;
  std::vector<std::byte> bytes(product(rows, row_bytes));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  const float largest = (scheme.table != nullptr ? 128.0F : static_cast<float>(1 << scheme.bits)) *
                        (scheme.groups_per_block() > 1 ? 32.0F : 1.0F);
  for (std::size_t block = 0; block < bytes.size(); block += scheme.block_bytes) {
    if (scheme.type == BlockType::kMxfp4) {
      bytes[block] = static_cast<std::byte>(121 + random() % 4);
      continue;
    }
    const std::vector<float> factors = random_floats(2, random);
    const float scale = factors[0] / largest;
    // A quantizer's minimums center the weights roughly. The types without multipliers add theirs.
    const float middle =
        scale * (static_cast<float>((1 << (scheme.bits - 1)) - scheme.zero) + factors[1]);
    const auto narrow = scheme.type == BlockType::kInt4Bf16 ? float_to_bf16 : float_to_f16;
    const std::array halves = {narrow(scale),
                               narrow(scheme.groups_per_block() > 1 ? middle : -middle)};
    std::memcpy(&bytes[block + scheme.scale_offset], halves.data(), scheme.has_minimums ? 4 : 2);
  }
  const auto file = FileBytes::adopt("random", std::move(bytes));
  return block_weight(
      {"random", DType::kU8, {rows, row_bytes}, file->bytes(), file, true, "", &scheme});
}

inline Codes random_codes(Form form, int rows, int cols, Random& random) {
  const int bits = form == Form::kInt8 || form == Form::kFp8 ? 8 : 4;
  const std::size_t row_bytes = product(ceil_div(cols * bits, 32), 4);
  const auto bytes = std::make_shared<std::vector<std::uint8_t>>(rows * row_bytes);
  for (std::uint8_t& byte : *bytes) {
    byte = static_cast<std::uint8_t>(random());
    if (form == Form::kFp8 && (byte & 0x7F) == 0x7F) --byte;  // not NaN
  }
  return {bits, reinterpret_cast<const std::byte*>(bytes->data()), row_bytes, 4, bytes};
}

struct Grouping {
  int group_size = 128;
  bool is_shuffled = false;
  DType scale_type = DType::kF16;
};

inline GroupScales random_scales(int rows, int cols, const Grouping& grouping, Random& random) {
  GroupScales scales{grouping.group_size};
  scales.values = random_floats(product(rows, ceil_div(cols, grouping.group_size)), random);
  for (float& scale : scales.values) {
    if (grouping.scale_type == DType::kF16) scale = f16_to_float(float_to_f16(scale));
    if (grouping.scale_type == DType::kBF16) scale = bf16_to_float(float_to_bf16(scale));
  }
  if (grouping.is_shuffled) {
    for (int col = 0; col < cols; ++col)
      scales.group_of_column.push_back(col / grouping.group_size);
    std::ranges::shuffle(scales.group_of_column, random);
  }
  return scales;
}

inline CanonicalWeight random_weight(Form form, int rows, int cols, const Grouping& grouping,
                                     Random& random) {
  if (form <= Form::kBf16) return random_dense(form, rows, cols, random);
  const Codes codes = random_codes(form, rows, cols, random);
  const GroupScales scales = random_scales(rows, cols, grouping, random);
  if (form == Form::kFp8) return {rows, cols, Fp8Form{codes, scales}};
  if (form == Form::kE2M1 || form == Form::kCodebook) {
    CodebookForm codebook{
        codes, scales, {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6}, 0.3F};
    if (form == Form::kCodebook)
      std::ranges::copy(random_floats(16, random), codebook.table.begin());
    return {rows, cols, codebook};
  }
  std::vector<std::uint8_t> zeros(scales.values.size(), 8);
  if (form != Form::kInt4Symmetric) {
    for (std::uint8_t& zero : zeros)
      zero = static_cast<std::uint8_t>(random() % (1U << codes.bits));
  }
  return {rows, cols, AffineIntForm{codes, scales, zeros}};
}

// The one codebook that the CPU's integer kernels take in two passes.
inline CanonicalWeight random_bitsandbytes_fp4(int rows, int cols, Random& random) {
  CanonicalWeight weight = random_weight(Form::kCodebook, rows, cols, {64}, random);
  auto& table = std::get<CodebookForm>(weight.form).table;
  table = {0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3};
  for (float& value : table) value /= 12;
  return weight;
}

}  // namespace graft::test
