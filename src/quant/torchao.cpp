// torchao's tensor subclasses, under the names that checkpoint/torchao_parts.h gives their parts.
// Those parts say how a module was rounded, so the config's entries are not consulted.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "quant/codes.h"
#include "quant/float_forms.h"
#include "quant/format.h"
#include "quant/scales.h"

namespace graft {
namespace {

constexpr int kInt4Zero = 8;
constexpr std::initializer_list<DType> kTorchaoScaleTypes = {DType::kF32, DType::kBF16,
                                                             DType::kF16};

// torchao's blocks divide a weight evenly, so the shape of the scales gives their size.
Block block_of_scales(ModuleTensors& module) {
  const StoredTensor& scale = module.take("weight_scale", kTorchaoScaleTypes);
  if (scale.num_elements() == 1) return Block::tensor();
  const Shape& grid = scale.shape;
  if (grid.size() != 2 || scale.bytes.empty() || module.rows() % grid[0] != 0 ||
      module.cols() % grid[1] != 0) {
    module.require_shape(scale, {module.rows(), 1});
  }
  if (grid[1] == module.cols()) {
    scale.fail(
        "has a scale for each input, but graft reads one for a tensor, an output, a group or a "
        "block. Quantize the model again with one of those.",
        Fault::kUnsupported);
  }
  return {static_cast<int>(module.rows() / grid[0]),
          grid[1] == 1 ? Block::kAll : static_cast<int>(module.cols() / grid[1])};
}

bool fits_4_bits(std::span<const std::byte> signed_bytes) {
  unsigned high_bits = 0;
  for (const std::byte value : signed_bytes) {
    high_bits |= (std::to_integer<unsigned>(value) + kInt4Zero) & 0xF0;
  }
  return high_bits == 0;
}

std::vector<std::uint8_t> plus_offset(std::span<const std::byte> signed_bytes, int offset) {
  std::vector<std::uint8_t> values(signed_bytes.size());
  std::ranges::transform(signed_bytes, values.begin(), [offset](std::byte value) {
    return static_cast<std::uint8_t>(std::to_integer<int>(value) + offset);
  });
  return values;
}

// The zero points as signed bytes, one for each block.
std::vector<std::byte> take_torchao_zeros(ModuleTensors& module, Block block) {
  const Shape grid = block.grid(module.rows(), module.cols());
  std::vector<std::byte> zeros(product(grid[0], grid[1]));
  if (module.find("weight_zero_point") == nullptr) return zeros;
  const StoredTensor& stored =
      module.take("weight_zero_point",
                  {DType::kI8, DType::kI32, DType::kI64, DType::kF32, DType::kBF16, DType::kF16});
  require_grid(module, stored, block);
  std::ranges::transform(stored.to_floats(), zeros.begin(), [&](float zero) {
    if (zero < -128 || zero > 127 || zero != std::trunc(zero)) {
      stored.fail(fmt::format("holds {}, but graft reads only zero points that are 8-bit integers. "
                              "Quantize the model again with those.",
                              zero),
                  Fault::kUnsupported);
    }
    return static_cast<std::byte>(static_cast<int>(zero));
  });
  return zeros;
}

// Integers of any width are stored one to a byte. Those that fit 4 bits are packed again.
AffineIntForm read_torchao_bytes(ModuleTensors& module) {
  const int rows = module.rows();
  const int cols = module.cols();
  const StoredTensor& weight = module.take("weight", {DType::kI8}, {rows, cols});
  const Block block = block_of_scales(module);
  module.expect_format("torchao integers, " + block.describe());
  const std::vector<std::byte> zeros = take_torchao_zeros(module, block);
  AffineIntForm form{.scales = take_block_scales(module, "weight_scale", block)};
  if (!weight.has_values) return form;

  const bool is_narrow = fits_4_bits(zeros) && fits_4_bits(weight.bytes);
  module.expect_format(fmt::format("torchao INT{}, {}", is_narrow ? 4 : 8, block.describe()));
  const int offset = is_narrow ? kInt4Zero : kSignedOffset;
  CodeBuffer buffer(rows, cols, is_narrow ? 4 : 8);
  for (int n = 0; n < rows; ++n) {
    buffer.set_row(n, plus_offset(weight.bytes.subspan(product(n, cols), cols), offset));
  }
  weight.release();
  form.codes = buffer.codes();
  form.zeros = spread_over_rows(plus_offset(zeros, offset), block, rows, cols);
  return form;
}

// The same weights with an offset for each group. Nothing unless BF16 holds each scale and offset.
std::optional<std::vector<std::byte>> int4_blocks(const AffineIntForm& form,
                                                  const std::vector<float>& offsets, int rows,
                                                  int cols) {
  constexpr int kBlockCols = 32;
  if (form.scales.group_size % kBlockCols != 0) return std::nullopt;
  std::vector<std::byte> bytes(
      product(rows, cols / kBlockCols, scheme_of(BlockType::kInt4Bf16).block_bytes));
  std::byte* next = bytes.data();
  for (int n = 0; n < rows; ++n) {
    for (int first = 0; first < cols; first += kBlockCols) {
      const std::size_t group = product(form.scales.group_of(first), rows) + n;
      for (const float factor : {form.scales.values[group], offsets[group]}) {
        const std::uint16_t bits = float_to_bf16(factor);
        if (bf16_to_float(bits) != factor) return std::nullopt;
        next = std::ranges::copy(std::as_bytes(std::span(&bits, 1)), next).out;
      }
      // A block's byte i holds its codes i and i + 16.
      for (int word = first / 8; word < first / 8 + 2; ++word) {
        const std::uint32_t low = form.codes.word(n, word);
        const std::uint32_t high = form.codes.word(n, word + 2);
        for (int shift = 0; shift < 32; shift += 4) {
          *next++ = static_cast<std::byte>((low >> shift & 0xF) | (high >> shift & 0xF) << 4);
        }
      }
    }
  }
  return bytes;
}

// Int4Tensor: W = code * scale + offset, with two signed codes to a byte, the first in its low
// half. Scales and offsets are [groups, rows].
Form read_torchao_int4(ModuleTensors& module) {
  const int rows = module.rows();
  const int cols = module.cols();
  const StoredTensor& weight =
      module.take("weight_packed", {DType::kI8, DType::kU8}, {rows, ceil_div(cols, 2)});
  const StoredTensor& scale = module.take("weight_scale", kTorchaoScaleTypes);
  const StoredTensor& offset = module.take("weight_offset", kTorchaoScaleTypes);
  const Shape& grid = scale.shape;
  if (grid.size() != 2 || grid[0] < 1 || cols % grid[0] != 0 || grid[1] != rows) {
    module.require_shape(scale, {ceil_div(cols, 128), rows});
  }
  offset.require_shape(grid,
                       fmt::format("That is the shape of '{}'. The file is corrupt; save it again.",
                                   printable(scale.stored_name())));
  const auto group_size = static_cast<int>(cols / grid[0]);
  module.expect_format("torchao INT4, " + Block::group(group_size).describe());
  if (!weight.has_values) return AffineIntForm{};

  CodeBuffer buffer(rows, cols, 4);
  for (int n = 0; n < rows; ++n) {
    std::ranges::transform(slice(weight, n).bytes, buffer.row(n), [](std::byte pair) {
      return std::to_integer<std::uint8_t>(pair) ^ 0x88;
    });
  }
  weight.release();
  AffineIntForm form{buffer.codes(), {group_size, {}, read_scales(scale)}};
  form.zeros.assign(form.scales.values.size(), kInt4Zero);
  const std::vector<float> offsets = read_scales(offset);
  if (std::ranges::all_of(offsets, [](float value) { return value == 0; })) return form;
  std::optional<std::vector<std::byte>> bytes = int4_blocks(form, offsets, rows, cols);
  if (!bytes) {
    offset.fail(
        "holds float zero points, which graft keeps only with BF16 scales and in groups "
        "of a multiple of 32. Quantize a bfloat16 copy of the model in such groups.",
        Fault::kUnsupported);
  }
  StoredTensor blocks = scale;
  blocks.file = FileBytes::adopt(scale.file->name(), std::move(bytes).value());
  blocks.bytes = blocks.file->bytes();
  blocks.dtype = DType::kU8;
  blocks.shape = {rows, std::ssize(blocks.bytes) / rows};
  blocks.blocks = &scheme_of(BlockType::kInt4Bf16);
  return block_weight(blocks).form;
}

Form read_torchao_module(ModuleTensors& module) {
  if (module.find("weight_packed") != nullptr || module.find("weight_offset") != nullptr) {
    return read_torchao_int4(module);
  }
  if (module.take("weight", {DType::kI8, DType::kF8E4M3}).dtype == DType::kI8) {
    return read_torchao_bytes(module);
  }
  Codes codes = take_fp8_codes(module);
  const Block block = block_of_scales(module);
  module.expect_format("torchao FP8, " + block.describe());
  return Fp8Form{std::move(codes), take_block_scales(module, "weight_scale", block)};
}

}  // namespace

Format torchao_format(const FormatConfig& /*config*/) {
  return {.names = {"torchao"},
          .companions = {"weight_scale", "weight_packed"},
          .read = read_torchao_module,
          .rescaling = Format::Rescaling::kNever};
}

}  // namespace graft
