#pragma once

#include <cstdint>

#include "vision/bitmap.h"

namespace graft {

enum class Filter : std::uint8_t { kBilinear, kBicubic };

// Equals torchvision's antialiased resize of 8-bit images on a CPU, bit for bit.
Bitmap resize(const Pixels& pixels, Size size, Filter filter);

// Any part of `box` beyond the image's right or bottom edge is filled with black.
Bitmap crop(const Pixels& pixels, const Box& box);

}  // namespace graft
