#include "vision/patches.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/repeatable_math.h"

namespace graft {
namespace {

constexpr int kRowAxis = 1;
constexpr int kColumnAxis = 2;

// Patch indexes, block by block. Within a block they are always in raster order.
std::vector<int> block_order(const TilePass& pass, bool lists_by_column) {
  const int side = pass.shape.block_size;
  const Size blocks = pass.patch_grid() / side;
  std::vector<int> order;
  for (int block = 0; block < blocks.area(); ++block) {
    const int top = side * (lists_by_column ? block % blocks.height : block / blocks.width);
    const int left = side * (lists_by_column ? block / blocks.height : block % blocks.width);
    for (int i = 0; i < side * side; ++i) {
      order.push_back((top + i / side) * pass.patch_grid().width + left + i % side);
    }
  }
  return order;
}

struct Neighbour {
  int index = 0;
  float weight = 0;
};

std::array<Neighbour, 2> neighbours(int index, int length, int side) {
  const float at =
      static_cast<float>(index * (side - 1)) / static_cast<float>(std::max(length - 1, 1));
  const int below = static_cast<int>(at);
  const float share = at - static_cast<float>(below);
  return {{{std::min(below, side - 1), 1 - share}, {std::min(below + 1, side - 1), share}}};
}

double read_theta(const Config& config, double fallback) {
  const Config rope = config.child("rope_parameters").value_or(config);
  const auto kind = rope.find<std::string>("rope_type").value_or("default");
  if (kind != "default" && kind != "axial") {
    rope.fail("rope_type", "must be default or axial in a vision tower. Correct it.");
  }
  const Config& holder = rope.has("rope_theta") ? rope : config;
  const double theta = holder.get("rope_theta", fallback);
  if (theta <= 0) holder.fail("rope_theta", "must be above 0. Correct it.");
  return theta;
}

}  // namespace

Tensor cut_patches(const TilePass& pass, const PatchLayout& layout) {
  const int side = pass.shape.patch_size;
  const int width = layout.size(side);
  const int pixel_stride = layout.has_channels_last ? kNumChannels : 1;
  const int channel_stride = layout.has_channels_last ? 1 : width / kNumChannels;
  const Size grid = pass.patch_grid();
  std::vector<float> values(product(grid.area(), width));
  const std::uint8_t* level = pass.tile->rgb.data();
  for (int y = 0; y < grid.height * side; ++y) {
    for (int x = 0; x < grid.width * side; ++x) {
      float* patch = &values[product(y / side * grid.width + x / side, width)];
      const int pixel = y % side * side + x % side;
      for (int channel = 0; channel < kNumChannels; ++channel) {
        const float value = (*pass.values)[channel][level[x * kNumChannels + channel]];
        for (int frame = 0; frame < layout.num_frames; ++frame) {
          patch[channel * channel_stride + (frame * side * side + pixel) * pixel_stride] = value;
        }
      }
    }
    level += product(pass.tile->size.width, kNumChannels);
  }
  const Tensor patches = pass.backend->allocate(grid.area(), width);
  pass.backend->write(values, patches);
  return patches;
}

Tensor join_blocks(const TilePass& pass, Tensor patches, bool lists_by_column) {
  const int count = pass.shape.patches_per_token();
  const Tensor blocks = pass.backend->allocate(patches.rows / count, patches.cols * count);
  pass.backend->gather_rows(patches, block_order(pass, lists_by_column),
                            blocks.split_rows(patches.cols));
  return blocks;
}

Tensor pool_blocks(const TilePass& pass, Tensor patches) {
  const int count = pass.shape.patches_per_token();
  const Tensor blocks = pass.backend->allocate(patches.rows / count, patches.cols);
  const std::vector<float> weights(patches.rows, 1 / static_cast<float>(count));
  pass.backend->mix_rows(patches, block_order(pass, false), weights, blocks);
  return blocks;
}

Tensor stretch_to_patches(const TilePass& pass, Tensor table, int side) {
  const Size grid = pass.patch_grid();
  std::vector<int> cells;
  std::vector<float> weights;
  for (int patch = 0; patch < grid.area(); ++patch) {
    for (const Neighbour& row : neighbours(patch / grid.width, grid.height, side)) {
      for (const Neighbour& column : neighbours(patch % grid.width, grid.width, side)) {
        cells.push_back(row.index * side + column.index);
        weights.push_back(row.weight * column.weight);
      }
    }
  }
  const Tensor out = pass.backend->allocate(grid.area(), table.cols);
  pass.backend->mix_rows(table, cells, weights, out);
  return out;
}

PatchWindows::PatchWindows(Size grid, int side) {
  for (int top = 0; top < grid.height; top += side) {
    for (int left = 0; left < grid.width; left += side) {
      const auto begin = static_cast<int>(order.size());
      for (int row = top; row < std::min(top + side, grid.height); ++row) {
        for (int column = left; column < std::min(left + side, grid.width); ++column) {
          order.push_back(row * grid.width + column);
        }
      }
      ranges.push_back({begin, static_cast<int>(order.size())});
    }
  }
}

PatchRope::PatchRope(const Config& config, double default_theta, int head_dim, Form form,
                     const Backend& backend)
    : head_dim_(head_dim), form_(form) {
  if (head_dim % 4 != 0) {
    config.fail("hidden_size",
                fmt::format("gives heads of {}, but RoPE over two axes needs a multiple of 4. "
                            "Correct it.",
                            head_dim));
  }
  const auto theta = static_cast<float>(read_theta(config, default_theta));
  std::vector<float> frequencies(head_dim / (form == Form::kWithinHalves ? 4 : 2));
  for (int i = 0; i < std::ssize(frequencies); ++i) {
    const int stagger = form == Form::kStaggered && i >= head_dim / 4 ? 2 : 0;
    const auto step = static_cast<float>(4 * i % head_dim + stagger);
    frequencies[i] = 1 / repeatable::pow(theta, step / static_cast<float>(head_dim));
  }
  frequencies_ = backend.make_vector(std::move(frequencies));
}

void PatchRope::rotate(const TilePass& pass, Tensor q, Tensor k) const {
  const Size grid = pass.patch_grid();
  const int first = form_ == Form::kNeighbours ? 1 : 0;
  std::vector<Position> positions(q.rows);
  for (int patch = 0; patch < grid.area(); ++patch) {
    positions[patch] = {0, first + patch / grid.width, first + patch % grid.width};
  }
  // Each of `axes` gives d/4 angles.
  const auto turn = [&](std::initializer_list<int> axes, int first_channel) {
    std::vector<int> axis_of_angle;
    for (const int axis : axes) axis_of_angle.insert(axis_of_angle.end(), head_dim_ / 4, axis);
    const Tensor angles =
        pass.backend->allocate(q.rows, 2 * static_cast<int>(axis_of_angle.size()));
    pass.backend->rope_angles(positions, *frequencies_, axis_of_angle, 1, angles);
    for (const Tensor x : {q, k}) {
      pass.backend->rotate(x, {head_dim_, form_ == Form::kNeighbours, first_channel}, angles);
    }
  };
  switch (form_) {
    case Form::kAcrossHalves:
    case Form::kStaggered:
      return turn({kRowAxis, kColumnAxis}, 0);
    case Form::kNeighbours:
      return turn({kColumnAxis, kRowAxis}, 0);
    case Form::kWithinHalves:
      turn({kColumnAxis}, 0);
      return turn({kRowAxis}, head_dim_ / 2);
  }
}

}  // namespace graft
