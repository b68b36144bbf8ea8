#include "backend/cpu/packed_weight.h"

namespace graft::cpu {

PackedWeight::PackedWeight(int rows, int cols, const PanelMatrix& layout, int line_cols,
                           bool has_zeros)
    : Weight(rows, cols), matrix_(layout) {
  const int groups = layout.group_size > 0 ? ceil_div(layout.cols, layout.group_size) : 0;
  const std::size_t scale_bytes =
      product(groups, kPanelRows, layout.scale_type == ScaleType::kF32 ? 4 : 2);
  const std::size_t zero_bytes = has_zeros ? product(groups, kPanelRows) : 0;
  matrix_.zeros_offset = has_zeros ? scale_bytes : 0;
  matrix_.codes_offset = round_up(scale_bytes + zero_bytes, kLineBytes);
  matrix_.panel_bytes = matrix_.codes_offset + product(layout.cols / line_cols, kLineBytes);
  memory_ = Buffer(num_panels() * matrix_.panel_bytes, Buffer::Pages::kHuge);
  matrix_.data = memory_.data();
}

std::size_t PackedWeight::size_bytes() const {
  return memory_.size() + column_order.size() * sizeof(std::int32_t);
}

}  // namespace graft::cpu
