#pragma once

#include <cstdint>

#include "backend/cuda/stream.h"

namespace graft::cuda {

// Activations rounded to FP16 for tensor cores: x[t, k] is about values[t, k] * scales[t].
struct HalfRows {
  const std::uint16_t* values = nullptr;  // FP16 [rows, cols]
  // Powers of two that bring each row's largest magnitude into [2^13, 2^14). A row that is not
  // finite has NaN here, and zeros for values.
  const float* scales = nullptr;
  int cols = 0;
  int rows = 0;
};

// Rounds x to FP16 in the stream's arena, fused into the launch that produced x where possible.
// `cols` is a multiple of 8. Column k of the result is column order[k] of x, or zero if order[k] is
// negative. `order` is a device pointer, or null to keep the column order and pad with zeros.
HalfRows round_rows(Stream& stream, Tensor x, int cols, const std::int32_t* order);

// gate = gating(gate, up). `up` has no rows for an activation alone, and is left as it is.
void apply_gating(Stream& stream, Tensor gate, Tensor up, const Gating& gating);

// As Backend::mix_rows, but `rows` and `weights` are device arrays, with `count` entries for each
// row of `out`.
void mix_device_rows(Stream& stream, Tensor x, const int* rows, const float* weights, int count,
                     Tensor out);

// The launch shape for reductions over a row. The summation order depends only on `cols`.
LaunchShape block_for_each_row(int rows, int cols);

}  // namespace graft::cuda
