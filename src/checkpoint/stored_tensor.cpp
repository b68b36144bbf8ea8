#include "checkpoint/stored_tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/arithmetic.h"
#include "base/small_floats.h"
#include "base/text.h"
#include "checkpoint/arrangement.h"
#include "graft/errors.h"

namespace graft {
namespace {

// A value is not finite when all of the bits in `mask` are set.
template <class Bits>
bool any_has_all_of(std::span<const std::byte> bytes, Bits mask) {
  Bits found = 0;
  for (std::size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
    found |= static_cast<Bits>((load_unaligned<Bits>(&bytes[i * sizeof(Bits)]) & mask) == mask);
  }
  return found != 0;
}

bool has_non_finite(DType dtype, std::span<const std::byte> bytes) {
  switch (dtype) {
    case DType::kF8E4M3:
      return any_has_all_of<std::uint8_t>(bytes, 0x7F);
    case DType::kF8E5M2:
      return any_has_all_of<std::uint8_t>(bytes, 0x7C);
    case DType::kF8E8M0:
      return any_has_all_of<std::uint8_t>(bytes, 0xFF);
    case DType::kF16:
      return any_has_all_of<std::uint16_t>(bytes, 0x7C00);
    case DType::kBF16:
      return any_has_all_of<std::uint16_t>(bytes, 0x7F80);
    case DType::kF32:
      return any_has_all_of<std::uint32_t>(bytes, 0x7F800000);
    case DType::kF64:
      return any_has_all_of<std::uint64_t>(bytes, 0x7FF0000000000000);
    default:
      return false;
  }
}

}  // namespace

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::size_t StoredTensor::num_elements() const {
  if (!arrangement) return bytes.size() / size_of(dtype);
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
}

Shape StoredTensor::value_shape() const {
  Shape values = shape;
  if (blocks != nullptr) values.back() = values.back() / blocks->block_bytes * blocks->block_cols;
  return values;
}

std::size_t StoredTensor::stored_bytes() const {
  return arrangement ? arrangement->stored_bytes : bytes.size();
}

void StoredTensor::fail(std::string_view problem, Fault fault) const {
  const std::string alias = former_name.empty() ? "" : fmt::format(" ({})", printable(name));
  throw CheckpointError(
      fault, stored_name(),
      fmt::format("{}: '{}'{} {}", file->name(), printable(stored_name()), alias, problem));
}

void StoredTensor::require_dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  std::vector<std::string_view> names;
  for (const DType type : allowed) names.push_back(name_of(type));
  fail(fmt::format("has type {}, but {} is expected. Check that the config belongs to this file.",
                   blocks != nullptr ? blocks->name : name_of(dtype), fmt::join(names, " or ")),
       Fault::kConfigMismatch);
}

void StoredTensor::require_shape(const Shape& expected, std::string_view remedy) const {
  if (value_shape() == expected) return;
  fail(fmt::format("has shape {}, but {} is expected. {}", format_shape(value_shape()),
                   format_shape(expected), remedy),
       Fault::kConfigMismatch);
}

void StoredTensor::require_finite() const {
  if (!has_values) return;
  if (arrangement && arrangement->restore) return restored(*this).require_finite();
  const std::size_t slice_bytes =
      round_up(std::size_t{32} << 20, blocks != nullptr ? blocks->block_bytes : 1);
  for (std::size_t offset = 0; offset < bytes.size(); offset += slice_bytes) {
    const auto slice = bytes.subspan(offset, std::min(slice_bytes, bytes.size() - offset));
    if (blocks != nullptr ? !blocks->are_finite(slice) : has_non_finite(dtype, slice)) {
      fail(
          "holds a NaN or an infinity. The file is corrupt, or the training or quantization that "
          "wrote it diverged; download it or make it again.",
          Fault::kNotFinite);
    }
    if (bytes.size() > slice_bytes) file->release(slice);
  }
}

void StoredTensor::decode(const std::byte* stored, std::span<float> out) const {
  if (blocks != nullptr) return blocks->dequantize(stored, out);
  widen(dtype, stored, out);
}

std::vector<float> StoredTensor::to_floats() const {
  if (has_values && arrangement && arrangement->restore) return restored(*this).to_floats();
  require_finite();
  std::vector<float> values(blocks != nullptr
                                ? num_elements() / blocks->block_bytes * blocks->block_cols
                                : num_elements());
  if (!has_values) return values;
  decode(bytes.data(), values);
  if (arrangement && !arrangement->column_order.empty()) {
    const std::vector<float> stored = values;
    const std::vector<std::int32_t>& order = arrangement->column_order;
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i - i % order.size() + order[i % order.size()]] = stored[i];
    }
  }
  if (dtype == DType::kF64 && has_non_finite(DType::kF32, std::as_bytes(std::span(values)))) {
    fail("holds a value too large for float32. The file is corrupt; download it again.");
  }
  return values;
}

StoredTensor slice(const StoredTensor& tensor, std::int64_t index,
                   std::optional<std::int64_t> count) {
  StoredTensor part = restored(tensor);
  const std::size_t stride = part.bytes.size() / tensor.shape[0];
  part.bytes = part.bytes.subspan(product(index, stride), product(count.value_or(1), stride));
  if (count) {
    part.shape[0] = *count;
  } else {
    part.shape.erase(part.shape.begin());
  }
  return part;
}

}  // namespace graft
