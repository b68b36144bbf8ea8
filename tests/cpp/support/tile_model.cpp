#include "support/tile_model.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace graft::test {
namespace {

void fault_unless(bool is_allowed, const char* rule) {
  if (!is_allowed) throw std::logic_error(rule);
}

template <class T>
T element_of(const std::uint8_t* row, int index) {
  T value;
  std::memcpy(&value, row + index * sizeof value, sizeof value);
  return value;
}

// The BF16 instruction reads and writes subnormals as zeros.
float flushed(float value) { return std::abs(value) < 0x1p-126F ? value * 0.0F : value; }

float bf16_of(const std::uint8_t* row, int index) {
  return flushed(std::bit_cast<float>(std::uint32_t{element_of<std::uint16_t>(row, index)} << 16));
}

}  // namespace

TileModel& TileModel::of_this_thread() {
  thread_local TileModel model;
  return model;
}

void TileModel::ldtilecfg(const void* config) {
  const auto* bytes = static_cast<const std::uint8_t*>(config);
  tilerelease();
  if (bytes[0] == 0) return;
  fault_unless(bytes[0] == 1, "The palette must be 0 or 1.");
  fault_unless(bytes[1] == 0, "A start row is only for resuming an instruction.");
  for (int i = 2; i < 16; ++i) fault_unless(bytes[i] == 0, "Reserved bytes must be zero.");
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = element_of<std::uint16_t>(bytes + 16, i);
    const int rows = bytes[48 + i];
    fault_unless(rows <= 16 && row_bytes <= 64, "A tile is at most 16 rows of 64 bytes.");
    fault_unless((rows == 0) == (row_bytes == 0), "A tile has both rows and columns, or neither.");
    fault_unless(i < 8 || rows == 0, "There are only 8 tiles.");
    if (i < 8) tiles_[i] = {rows, row_bytes};
  }
  is_configured_ = true;
}

void TileModel::tilerelease() { is_configured_ = false; }

TileModel::Tile& TileModel::valid(int tile) {
  fault_unless(is_configured_, "The tiles are not configured.");
  fault_unless(tile < 8 && tiles_[tile].rows > 0, "The tile is not configured.");
  fault_unless(tiles_[tile].row_bytes % 4 == 0, "A row must be whole 32-bit words.");
  return tiles_[tile];
}

void TileModel::tilezero(int tile) { std::memset(valid(tile).bytes, 0, sizeof(Tile::bytes)); }

void TileModel::tileloadd(int tile, const void* base, std::ptrdiff_t stride) {
  Tile& to = valid(tile);
  for (int row = 0; row < to.rows; ++row) {
    std::memcpy(to.bytes[row], static_cast<const std::byte*>(base) + row * stride, to.row_bytes);
  }
}

void TileModel::tilestored(int tile, void* base, std::ptrdiff_t stride) {
  const Tile& from = valid(tile);
  for (int row = 0; row < from.rows; ++row) {
    std::memcpy(static_cast<std::byte*>(base) + row * stride, from.bytes[row], from.row_bytes);
  }
}

void TileModel::check_product(int sums, int a, int b) {
  fault_unless(sums != a && sums != b && a != b, "A product needs three different tiles.");
  fault_unless(valid(sums).rows == valid(a).rows && valid(sums).row_bytes == valid(b).row_bytes &&
                   valid(a).row_bytes / 4 == valid(b).rows,
               "The tiles' shapes do not make a matrix product.");
  ++num_products_;
}

void TileModel::tdpbsud(int sums, int a, int b) {
  check_product(sums, a, b);
  for (int m = 0; m < tiles_[sums].rows; ++m) {
    for (int n = 0; n < tiles_[sums].row_bytes / 4; ++n) {
      auto sum = element_of<std::uint32_t>(tiles_[sums].bytes[m], n);
      for (int k = 0; k < tiles_[b].rows; ++k) {
        for (int i = 0; i < 4; ++i) {
          sum += static_cast<std::int8_t>(tiles_[a].bytes[m][4 * k + i]) *
                 tiles_[b].bytes[k][4 * n + i];
        }
      }
      std::memcpy(&tiles_[sums].bytes[m][4 * n], &sum, sizeof sum);
    }
  }
}

// The even and the odd columns are summed apart, from zero, and only then join the tile's sum.
void TileModel::tdpbf16ps(int sums, int a, int b) {
  check_product(sums, a, b);
  for (int m = 0; m < tiles_[sums].rows; ++m) {
    for (int n = 0; n < tiles_[sums].row_bytes / 4; ++n) {
      float halves[2] = {};
      for (int k = 0; k < tiles_[b].rows; ++k) {
        for (int i = 0; i < 2; ++i) {
          halves[i] = flushed(std::fma(bf16_of(tiles_[a].bytes[m], 2 * k + i),
                                       bf16_of(tiles_[b].bytes[k], 2 * n + i), halves[i]));
        }
      }
      const float earlier = flushed(element_of<float>(tiles_[sums].bytes[m], n));
      const float sum = flushed(earlier + flushed(halves[0] + halves[1]));
      std::memcpy(&tiles_[sums].bytes[m][4 * n], &sum, sizeof sum);
    }
  }
}

}  // namespace graft::test
