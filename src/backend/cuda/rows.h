#pragma once

#include <cstdint>

#include "backend/cuda/stream.h"

namespace graft::cuda {

// Rows as tensor cores take them: x[t, k] is about values[t, k] * scales[t].
struct HalfRows {
  const std::uint16_t* values = nullptr;  // FP16 [rows, cols]
  // Powers of two that bring each row's largest magnitude into [2^13, 2^14). A row that is not
  // finite has NaN here, and zeros for values.
  const float* scales = nullptr;
  int cols = 0;
};

// Rounds x into the stream's arena, joining the launch that made x where it can. `cols` is a
// multiple of 8. Column k of the result is column order[k] of x, or zero if that is negative. A
// null `order` keeps the columns as they are, and pads them with zeros. It is the device's pointer.
HalfRows round_rows(Stream& stream, Tensor x, int cols, const std::int32_t* order);

// gate = gating(gate, up). `up` has no rows for an activation alone, and is left as it is.
void apply_gating(Stream& stream, Tensor gate, Tensor up, const Gating& gating);

// Backend::mix_rows, with `count` entries for each row of `out` in two lists that are on the
// device.
void mix_device_rows(Stream& stream, Tensor x, const int* rows, const float* weights, int count,
                     Tensor out);

// For work that sums over a row. The order of that sum depends on the width alone.
LaunchShape block_for_each_row(int rows, int cols);

}  // namespace graft::cuda
