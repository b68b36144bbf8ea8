#include "quant/scales.h"

#include <fmt/format.h>

#include <charconv>
#include <cstring>

namespace graft {
namespace {

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// The numbers in a text such as "128x128". One that is malformed is left as 0.
std::vector<int> split_sizes(std::string_view text) {
  std::vector<int> sizes;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view part = text.substr(start, text.find('x', start) - start);
    const char* end = part.data() + part.size();
    if (std::from_chars(part.data(), end, sizes.emplace_back()).ptr != end) sizes.back() = 0;
    start += part.size() + 1;
  }
  return sizes;
}

}  // namespace

std::string Block::describe() const {
  if (*this == tensor()) return "per tensor";
  if (*this == channel()) return "per channel";
  return rows == 1 ? fmt::format("groups of {}", cols) : fmt::format("blocks of {}x{}", rows, cols);
}

std::optional<Block> find_group(const Config& config, std::string_view key) {
  const std::optional<int> size = config.find<int>(key);
  if (!size) return std::nullopt;
  if (*size == -1) return Block::channel();
  if (*size < 1) {
    config.fail(key,
                fmt::format("is {}, where a positive size or -1 is expected. Correct it.", *size));
  }
  return Block::group(*size);
}

std::optional<Block> find_block(const Config& config, std::string_view key) {
  if (!config.has(key)) return std::nullopt;
  const std::vector<int> sizes = config.is_string(key)
                                     ? split_sizes(config.require<std::string>(key))
                                     : config.require<std::vector<int>>(key);
  if (sizes.size() != 2 || sizes[0] < 1 || sizes[1] < 1) {
    config.fail(key, "is not two positive sizes, such as [128, 128]. Correct it.");
  }
  return Block{sizes[0], sizes[1]};
}

GroupScales group_scales(const std::vector<float>& values, Block block, int rows, int cols) {
  return {std::min(block.cols, cols), {}, spread_over_rows(values, block, rows, cols)};
}

std::vector<float> read_scales(const StoredTensor& tensor) {
  if (!tensor.has_values) return {};
  StoredTensor scales = tensor;
  if (scales.dtype == DType::kU8) scales.dtype = DType::kF8E8M0;
  std::vector<float> values = scales.to_floats();
  scales.release();
  return values;
}

void require_grid(const ModuleTensors& module, const StoredTensor& tensor, Block block) {
  const Shape grid = block.grid(module.rows(), module.cols());
  if (without_ones(tensor.shape) != without_ones(grid)) module.require_shape(tensor, grid);
}

GroupScales take_block_scales(ModuleTensors& module, std::string_view suffix, Block block,
                              std::initializer_list<DType> dtypes) {
  const StoredTensor& tensor = module.take(suffix, dtypes);
  require_grid(module, tensor, block);
  if (!tensor.has_values) return {};
  return group_scales(read_scales(tensor), block, module.rows(), module.cols());
}

float take_tensor_scale(ModuleTensors& module, std::string_view suffix) {
  const StoredTensor& tensor = module.take(suffix, {DType::kF32, DType::kBF16, DType::kF16});
  require_grid(module, tensor, Block::tensor());
  if (!tensor.has_values) return 1;
  const float scale = read_scales(tensor).front();
  if (scale < std::numeric_limits<float>::min()) {
    tensor.fail(fmt::format(
        "is {}, but must be positive. The calibration that wrote it failed; quantize the model "
        "again, or use another copy.",
        scale));
  }
  return scale;
}

void assign_groups(const StoredTensor& group_index, GroupScales& scales) {
  if (!group_index.has_values) return;
  std::vector<std::int32_t> groups(group_index.num_elements());
  std::memcpy(groups.data(), group_index.bytes.data(), group_index.bytes.size());
  const int cols = static_cast<int>(groups.size());
  const int num_groups = ceil_div(cols, scales.group_size);
  bool is_natural = true;
  for (int col = 0; col < cols; ++col) {
    if (groups[col] < 0 || groups[col] >= num_groups) {
      group_index.fail(
          fmt::format("puts input {} in group {}, but the groups are 0 to {}. The file is corrupt; "
                      "download it again.",
                      col, groups[col], num_groups - 1));
    }
    is_natural = is_natural && groups[col] == col / scales.group_size;
  }
  if (!is_natural) scales.group_of_column = std::move(groups);
}

}  // namespace graft
