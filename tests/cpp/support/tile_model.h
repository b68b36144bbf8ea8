#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::test {

// AMX's eight tile registers and their instructions, as the pseudo-code of Intel's Software
// Developer's Manual defines them for palette 1. Where a CPU would fault, this throws
// std::logic_error.
class TileModel {
 public:
  static TileModel& of_this_thread();

  void ldtilecfg(const void* config);
  void tilerelease();
  void tilezero(int tile);
  void tileloadd(int tile, const void* base, std::ptrdiff_t stride);
  void tilestored(int tile, void* base, std::ptrdiff_t stride);
  void tdpbsud(int sums, int a, int b);
  void tdpbf16ps(int sums, int a, int b);

  [[nodiscard]] bool is_configured() const { return is_configured_; }
  // How many multiplying instructions have run.
  [[nodiscard]] std::int64_t num_products() const { return num_products_; }

 private:
  struct Tile {
    int rows;
    int row_bytes;
    std::uint8_t bytes[16][64];
  };

  Tile& valid(int tile);
  void check_product(int sums, int a, int b);

  Tile tiles_[8] = {};
  bool is_configured_ = false;
  std::int64_t num_products_ = 0;
};

}  // namespace graft::test
