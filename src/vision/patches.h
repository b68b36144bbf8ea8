#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "vision/vision.h"

// A tower has one row for each patch of its tile, row by row. These know that geometry.

namespace graft {

// How the values of a patch are flattened.
struct PatchLayout {
  int num_frames = 1;  // a video tower sees the image this many times, within each channel
  bool has_channels_last = false;

  [[nodiscard]] int size(int patch_size) const {
    return kNumChannels * num_frames * patch_size * patch_size;
  }
};

Tensor cut_patches(const TilePass& pass, const PatchLayout& layout = {});

// One row for each square block of patches: their rows side by side, or their mean.
Tensor join_blocks(const TilePass& pass, Tensor patches, bool lists_by_column = false);
Tensor pool_blocks(const TilePass& pass, Tensor patches);

// `table` has a row for each cell of a square. Interpolates it bilinearly, corner on corner.
Tensor stretch_to_patches(const TilePass& pass, Tensor table, int side);

// RoPE in which half of the angles follow a patch's row, and half its column.
class PatchRope {
 public:
  enum class Form : std::uint8_t {
    kAcrossHalves,  // channel i pairs with i + d/2; the row's angles come first
    kWithinHalves,  // i pairs with i + d/4; the column turns the first half of a head
    kNeighbours,    // 2i pairs with 2i + 1; the column's come first, and positions count from 1
  };

  // `config` is the tower's.
  PatchRope(const Config& config, double default_theta, int head_dim, Form form,
            const Backend& backend);

  // A row after the patches, such as a class token, is not turned.
  void rotate(const TilePass& pass, Tensor q, Tensor k) const;

 private:
  int head_dim_;
  Form form_;
  std::unique_ptr<Vector> frequencies_;  // one axis's, twice over unless kWithinHalves
};

}  // namespace graft
