#include "base/dtype.h"

#include <array>

#include "base/small_floats.h"

namespace graft {
namespace {

template <class Stored>
float cast_to_float(Stored value) {
  return static_cast<float>(value);
}

template <class Stored, float (*kConvert)(Stored) = cast_to_float<Stored>>
void widen_as(const std::byte* data, std::span<float> out) {
  for (std::size_t i = 0; i < out.size(); ++i) {
    out[i] = kConvert(load_unaligned<Stored>(data + i * sizeof(Stored)));
  }
}

struct Traits {
  std::string_view name;
  std::size_t size_bytes;
  void (*widen)(const std::byte*, std::span<float>);
};

// In the order of DType.
constexpr std::array<Traits, 16> kTraits = {{
    {"BOOL", 1, widen_as<std::uint8_t>},
    {"U8", 1, widen_as<std::uint8_t>},
    {"I8", 1, widen_as<std::int8_t>},
    {"U16", 2, widen_as<std::uint16_t>},
    {"I16", 2, widen_as<std::int16_t>},
    {"U32", 4, widen_as<std::uint32_t>},
    {"I32", 4, widen_as<std::int32_t>},
    {"U64", 8, widen_as<std::uint64_t>},
    {"I64", 8, widen_as<std::int64_t>},
    {"F8_E4M3", 1, widen_as<std::uint8_t, e4m3_to_float>},
    {"F8_E5M2", 1, widen_as<std::uint8_t, e5m2_to_float>},
    {"F8_E8M0", 1, widen_as<std::uint8_t, e8m0_to_float>},
    {"F16", 2, widen_as<std::uint16_t, f16_to_float>},
    {"BF16", 2, widen_as<std::uint16_t, bf16_to_float>},
    {"F32", 4, widen_as<float>},
    {"F64", 8, widen_as<double>},
}};

const Traits& traits_of(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::size_t size_of(DType dtype) { return traits_of(dtype).size_bytes; }

std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

bool is_plain_float(DType dtype) {
  return dtype == DType::kF16 || dtype == DType::kBF16 || dtype == DType::kF32;
}

void widen(DType dtype, const std::byte* data, std::span<float> out) {
  traits_of(dtype).widen(data, out);
}

}  // namespace graft
