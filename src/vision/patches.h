#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "vision/vision.h"

// Operations on a tile's patch grid. A tower's tensors have one row per patch, in raster order.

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

// Merge each square block of patches into one row, by concatenation (join) or by averaging (pool).
Tensor join_blocks(const TilePass& pass, Tensor patches, bool lists_by_column = false);
Tensor pool_blocks(const TilePass& pass, Tensor patches);

// Interpolates a side x side table of embeddings to the patch grid, bilinearly with align_corners.
Tensor stretch_to_patches(const TilePass& pass, Tensor table, int side);

// The patch grid, cut into squares from its top left corner. Those at the right and bottom edges
// may be smaller.
struct PatchWindows {
  PatchWindows(Size grid, int side);

  std::vector<int> order;          // patch indexes, window by window
  std::vector<TokenRange> ranges;  // of `order`, one for each window
};

// 2D RoPE: half of the angles depend on a patch's row, and half on its column.
class PatchRope {
 public:
  enum class Form : std::uint8_t {
    kAcrossHalves,  // channel i pairs with i + d/2; the row's angles come first
    kWithinHalves,  // i pairs with i + d/4; the column rotates the first half of a head
    kNeighbours,    // 2i pairs with 2i + 1; column angles come first; positions start at 1
    kStaggered,     // as kAcrossHalves, but the axes take turns along one ladder of frequencies
  };

  // `config` is the tower's.
  PatchRope(const Config& config, double default_theta, int head_dim, Form form,
            const Backend& backend);

  // Rows after the patches, such as a class token, are not rotated.
  void rotate(const TilePass& pass, Tensor q, Tensor k) const;

 private:
  int head_dim_;
  Form form_;
  // The frequencies of both axes, or of one if the form is kWithinHalves.
  std::unique_ptr<Vector> frequencies_;
};

}  // namespace graft
