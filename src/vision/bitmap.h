#pragma once

#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "graft/image.h"

namespace graft {

inline constexpr int kNumChannels = 3;

// A width and height, in pixels, patches, tiles or tokens.
struct Size {
  int width = 0;
  int height = 0;

  [[nodiscard]] int area() const { return width * height; }

  Size operator*(int factor) const { return {width * factor, height * factor}; }
  Size operator/(int divisor) const { return {width / divisor, height / divisor}; }
  bool operator==(const Size&) const = default;
};

struct Box {
  int left = 0;
  int top = 0;
  Size size;
};

// Pixels that own their bytes.
struct Bitmap {
  Size size;
  std::vector<std::uint8_t> rgb;

  // All black.
  explicit Bitmap(Size of) : size(of), rgb(product(of.width, of.height, kNumChannels)) {}

  [[nodiscard]] Pixels view() const { return {size.width, size.height, rgb}; }
};

}  // namespace graft
