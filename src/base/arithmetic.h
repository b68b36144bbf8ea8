#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

namespace graft {

template <std::integral T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <std::integral T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The product of counts that are not negative, computed wide enough to be a size or an offset.
template <std::integral... T>
constexpr std::size_t product(T... factors) {
  return (static_cast<std::size_t>(factors) * ...);
}

}  // namespace graft
