#pragma once

#include "backend/cpu/kernels/matrix/tile_config.h"
#include "backend/cpu/kernels/matrix/unit_slab.h"

namespace graft::cpu::GRAFT_ISA {

// See unit_slab.h. Tiles 0 to 3 hold each panel's sums, tile 4 holds x, and tiles 5 to 7 take turns
// to hold codes. A panel's lines are already the rows that AMX wants.
class MatrixUnit {
 public:
  static constexpr int kTokens = kMaxTileRows;

  MatrixUnit(int num_tokens, int block_size)
      : num_tokens_(num_tokens),
        block_size_(block_size),
        rows_(smaller(kTokens, num_tokens)),
        depth_(smaller(kMaxTileRowBytes, block_size)) {
    TileConfig config;
    for (int tile = 0; tile < 4; ++tile) config.shape(tile, rows_, kLineBytes);
    config.shape(4, rows_, depth_);
    for (int tile = 5; tile < 8; ++tile) config.shape(tile, depth_ / 4, kLineBytes);
    configure_tiles(&config);
  }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;
  ~MatrixUnit() { release_tiles(); }

  template <class Work>
  GRAFT_INLINE void multiply(const UnitSlab slab, const Work& work) const {
    static_assert(kMaxTilePanels == 4 && kPanelVectors == 1);
    alignas(kLineBytes) I32 sums[kTokens][kUnitVectors];
    start_block(slab, 0, 0);
    for (int done = 0; done < num_tokens_; done += rows_) {
      const int first = first_of_tile(done);
      const int end = first + rows_;
      for (int block = 0, next_col = block_size_; next_col - block_size_ < slab.cols;
           ++block, next_col += block_size_) {
        store_tile<0>(&sums[0][0], sizeof sums[0]);
        store_tile<1>(&sums[0][1], sizeof sums[0]);
        store_tile<2>(&sums[0][2], sizeof sums[0]);
        store_tile<3>(&sums[0][3], sizeof sums[0]);
        // The unit works on the next block while the vector units scale this one.
        if (next_col < slab.cols) {
          start_block(slab, first, next_col);
        } else if (end < num_tokens_) {
          start_block(slab, first_of_tile(end), 0);
        }
        work(block, [&](const auto& use) GRAFT_LAMBDA {
          for (int token = done; token < end; ++token) {
            GRAFT_UNROLL
            for (int v = 0; v < kUnitVectors; ++v) use(token, v, sums[token - first][v]);
          }
        });
      }
    }
  }

 private:
  // The last tile overlaps the one before it, so that all have one shape.
  [[nodiscard]] GRAFT_INLINE int first_of_tile(int num_done) const {
    return smaller(num_done, num_tokens_ - rows_);
  }

  GRAFT_INLINE void start_block(const UnitSlab& slab, int token, int begin) const {
    zero_tile<0>();
    zero_tile<1>();
    zero_tile<2>();
    zero_tile<3>();
    for (int col = begin, end = smaller(slab.cols, begin + block_size_); col < end; col += depth_) {
      const std::byte* codes = slab.codes + col / 4 * slab.line_stride_bytes;
      load_tile<4>(slab.x[token].codes + col, sizeof(Int8Slab));
      add_panel<0, 5>(slab, codes);
      add_panel<1, 6>(slab, codes);
      add_panel<2, 7>(slab, codes);
      add_panel<3, 5>(slab, codes);
    }
  }

  template <int kPanel, int kCodesTile>
  GRAFT_INLINE static void add_panel(const UnitSlab& slab, const std::byte* codes) {
    load_tile<kCodesTile>(codes + kPanel * slab.panel_stride_bytes, slab.line_stride_bytes);
    add_int8_tile_product<kPanel, 4, kCodesTile>();
  }

  int num_tokens_;
  int block_size_;
  int rows_;
  int depth_;  // the columns of one instruction
};

}  // namespace graft::cpu::GRAFT_ISA
