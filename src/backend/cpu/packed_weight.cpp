#include "backend/cpu/packed_weight.h"

namespace graft::cpu {
namespace {

PanelMatrix with_offsets(PanelMatrix layout, int line_cols, bool has_zeros) {
  const int groups = layout.group_size > 0 ? ceil_div(layout.cols, layout.group_size) : 0;
  const std::size_t scale_bytes =
      product(groups, kPanelRows, layout.scale_type == ScaleType::kF32 ? 4 : 2);
  const std::size_t zero_bytes = has_zeros ? product(groups, kPanelRows) : 0;
  layout.zeros_offset = has_zeros ? scale_bytes : 0;
  layout.codes_offset = round_up(scale_bytes + zero_bytes, kLineBytes);
  layout.panel_bytes = layout.codes_offset + product(layout.cols / line_cols, kLineBytes);
  return layout;
}

}  // namespace

PackedWeight::PackedWeight(int rows, int cols, const PanelMatrix& layout, int line_cols,
                           bool has_zeros)
    : PackedWeight(rows, cols, with_offsets(layout, line_cols, has_zeros)) {}

PackedWeight::PackedWeight(int rows, int cols, const PanelMatrix& layout)
    : Weight(rows, cols),
      matrix_(layout),
      memory_(num_panels() * layout.panel_bytes, Buffer::Pages::kHuge) {
  matrix_.data = memory_.data();
}

std::size_t PackedWeight::size_bytes() const {
  return memory_.size() + column_order.size() * sizeof(std::int32_t);
}

}  // namespace graft::cpu
