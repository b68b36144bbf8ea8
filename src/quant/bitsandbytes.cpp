// bitsandbytes: NF4 and FP4 with plain or nested scales, and LLM.int8.

#include "quant/bitsandbytes.h"

#include <fmt/format.h>

#include <numeric>

#include "quant/codes.h"
#include "quant/format.h"
#include "quant/scales.h"

namespace graft {
namespace {

constexpr std::string_view kNf4State = "weight.quant_state.bitsandbytes__nf4";
constexpr std::string_view kFp4State = "weight.quant_state.bitsandbytes__fp4";

Codes codes_of_flat(std::span<const std::byte> flat, int rows, int cols) {
  CodeBuffer buffer(rows, cols, 4);
  std::vector<std::uint8_t> codes(cols);
  for (int n = 0; n < rows; ++n) {
    const std::size_t first = product(n, cols);
    if (cols % 2 == 0) {
      std::ranges::transform(flat.subspan(first / 2, cols / 2), buffer.row(n), [](std::byte pair) {
        return std::to_integer<std::uint8_t>(pair << 4 | pair >> 4);
      });
      continue;
    }
    for (std::size_t i = first; i < first + cols; ++i) {
      codes[i - first] = std::to_integer<std::uint8_t>(flat[i / 2] >> (i % 2 == 0 ? 4 : 0)) & 0xF;
    }
    buffer.set_row(n, codes);
  }
  return buffer.codes();
}

// If blocks span rows, groups of gcd(cols, block_size) columns are used, which never cross a block.
GroupScales scales_of_flat(const FlatBlocks& blocks, int rows, int cols) {
  const Block group = Block::group(std::gcd(cols, blocks.block_size));
  if (group.cols == blocks.block_size) return group_scales(blocks.absmax, group, rows, cols);
  std::vector<float> values(product(rows, cols / group.cols));
  const std::size_t repeats = blocks.block_size / group.cols;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = blocks.absmax[i / repeats];
  return group_scales(values, group, rows, cols);
}

int require_block_size(const Config& state, std::string_view key) {
  const int size = state.require<int>(key);
  if (size < 1) state.fail(key, "is not positive. The file is corrupt; download it again.");
  return size;
}

// The JSON object that the library stores as a tensor of bytes.
Config read_state(const ModuleTensors& module, const StoredTensor& tensor) {
  Config state =
      Config::parse({reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()},
                    fmt::format("{}: '{}'", tensor.file->name(), tensor.name));
  const auto shape = state.require<std::vector<int>>("shape");
  Shape expected = {module.rows(), module.cols()};
  if (module.stack().count > 1) expected.insert(expected.begin(), module.stack().count);
  if (!std::ranges::equal(shape, expected)) {
    state.fail(
        "shape",
        fmt::format("is {}, but {} is expected. Check that config.json belongs to these weights.",
                    format_shape({shape.begin(), shape.end()}), format_shape(expected)),
        Fault::kConfigMismatch);
  }
  return state;
}

std::vector<float> take_floats(ModuleTensors& module, std::string_view name, std::int64_t count) {
  return read_scales(module.take(name, {DType::kF32, DType::kBF16, DType::kF16}, {count}));
}

// This module's slice of a tensor that has `count` values for each matrix in the stack.
StoredTensor take_share(ModuleTensors& module, std::string_view name,
                        std::initializer_list<DType> dtypes, std::int64_t count) {
  StoredTensor share = module.take(name, dtypes, {count * module.stack().count});
  const std::size_t size_bytes = product(count, size_of(share.dtype));
  share.shape = {count};
  share.bytes = share.bytes.subspan(module.stack().index * size_bytes, size_bytes);
  return share;
}

std::vector<float> take_absmax(ModuleTensors& module, const Config& state,
                               std::int64_t num_blocks) {
  if (!state.has("nested_blocksize")) {
    return read_scales(
        take_share(module, "weight.absmax", {DType::kF32, DType::kBF16, DType::kF16}, num_blocks));
  }
  const int nested_size = require_block_size(state, "nested_blocksize");
  const auto offset = static_cast<float>(state.require<double>("nested_offset"));
  const StoredTensor codes = take_share(module, "weight.absmax", {DType::kU8}, num_blocks);
  const auto table = take_floats(module, "weight.nested_quant_map", 256);
  const auto scales = take_floats(module, "weight.nested_absmax",
                                  ceil_div(num_blocks * module.stack().count, nested_size));
  const std::int64_t first = num_blocks * module.stack().index;
  std::vector<float> absmax(num_blocks);
  for (std::int64_t i = 0; i < num_blocks; ++i) {
    absmax[i] =
        table[std::to_integer<std::size_t>(codes.bytes[i])] * scales[(first + i) / nested_size] +
        offset;
  }
  codes.release();
  return absmax;
}

// For a load from headers alone. The shapes depend on the quant state, so only dtypes are checked.
void take_scales_unread(ModuleTensors& module) {
  const auto take_any_floats = [&](std::string_view name) {
    module.take(name, {DType::kF32, DType::kBF16, DType::kF16});
  };
  take_any_floats("weight.quant_map");
  const StoredTensor* absmax = module.find("weight.absmax");
  if (absmax == nullptr || absmax->dtype != DType::kU8) return take_any_floats("weight.absmax");
  module.take("weight.absmax", {DType::kU8});
  take_any_floats("weight.nested_quant_map");
  take_any_floats("weight.nested_absmax");
}

// Each weight's quant state says whether it is NF4 or FP4. `prefers_fp4` only decides which state
// tensor the error names when both are missing.
CodebookForm read_4_bit(ModuleTensors& module, bool prefers_fp4) {
  const bool is_fp4 = !module.find(kNf4State) && (module.find(kFp4State) || prefers_fp4);
  module.expect_format(is_fp4 ? "bitsandbytes FP4" : "bitsandbytes NF4");
  const StoredTensor& stored_state = module.take(is_fp4 ? kFp4State : kNf4State, {DType::kU8});
  const Stack stack = module.stack();
  const auto count = static_cast<std::int64_t>(product(module.rows(), module.cols()));

  // bnb_4bit_quant_storage relabels the same bytes as another type.
  const StoredTensor& weight =
      module.take("weight", {DType::kU8, DType::kI8, DType::kBF16, DType::kF16, DType::kF32});
  module.require_shape(weight, {num_words(count * stack.count, 4, weight.dtype), 1});
  if (!weight.has_values) {
    take_scales_unread(module);
    return {};
  }

  const Config state = read_state(module, stored_state);
  const int block_size = require_block_size(state, "blocksize");
  if (stack.count > 1 && (count % block_size != 0 || count % 2 != 0)) {
    weight.fail(
        fmt::format("has blocks of {} that cross from one expert into the next. Use a copy of "
                    "the model whose experts are stored one by one.",
                    block_size),
        Fault::kUnsupported);
  }
  FlatBlocks blocks{weight.bytes.subspan(stack.index * count / 2, ceil_div(count, 2)),
                    take_absmax(module, state, ceil_div(count, block_size)), block_size};
  std::ranges::copy(take_floats(module, "weight.quant_map", 16), blocks.table.begin());
  CodebookForm form = codebook_form(blocks, module.rows(), module.cols());
  weight.file->release(blocks.codes);
  return form;
}

AffineIntForm read_8_bit(ModuleTensors& module) {
  module.expect_format("bitsandbytes 8-bit");
  const StoredTensor& weight = module.take("weight", {DType::kI8}, {module.rows(), module.cols()});
  if (module.find("weight_format")) {
    const StoredTensor& layout = module.take("weight_format", {DType::kU8});
    if (layout.bytes.size() != 1 || (layout.has_values && layout.bytes[0] != std::byte{0})) {
      layout.fail(
          "says that the weight is tiled for a GPU, which bitsandbytes itself no longer reads. "
          "Quantize the model again with a current version.",
          Fault::kUnsupported);
    }
  }
  GroupScales scales = take_block_scales(module, "SCB", Block::channel());
  for (float& scale : scales.values) scale /= 127;
  return {codes_of_signed_bytes(weight, module.rows(), module.cols()), std::move(scales),
          std::vector<std::uint8_t>(module.rows(), kSignedOffset)};
}

}  // namespace

CodebookForm codebook_form(const FlatBlocks& blocks, int rows, int cols) {
  return {codes_of_flat(blocks.codes, rows, cols), scales_of_flat(blocks, rows, cols),
          blocks.table};
}

Format bitsandbytes_format(const FormatConfig& config) {
  const Config& main = config.main;
  const bool is_8_bit = !main.is_blank("load_in_8bit") || !main.is_blank("_load_in_8bit");
  const bool is_fp4 = lower_case_value(main, "bnb_4bit_quant_type") == "fp4";
  const auto read = [=](ModuleTensors& module) {
    return is_8_bit ? Form(read_8_bit(module)) : Form(read_4_bit(module, is_fp4));
  };
  return {.names = {"bitsandbytes"},
          .companions = {"weight.absmax", "weight.quant_map", kNf4State, kFp4State, "SCB"},
          .read = read,
          .rescaling = Format::Rescaling::kNever,
          .fusing = Format::Fusing::kAllExperts};
}

}  // namespace graft
