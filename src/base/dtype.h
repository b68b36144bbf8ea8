#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace graft {

// The element types of safetensors files.
enum class DType : std::uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF8E4M3,
  kF8E5M2,
  kF8E8M0,
  kF16,
  kBF16,
  kF32,
  kF64,
};

std::size_t size_of(DType dtype);

// The spelling of safetensors headers, such as "BF16".
std::string_view name_of(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);

// F16, BF16 or F32: the types that an unquantized weight can have.
bool is_plain_float(DType dtype);

// Converts out.size() values at `data`, which need not be aligned.
void widen(DType dtype, const std::byte* data, std::span<float> out);

}  // namespace graft
