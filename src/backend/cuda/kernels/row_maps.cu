#include "backend/cuda/kernels/strip.cuh"

namespace graft::cuda {
namespace {

GRAFT_DEVICE float* row_of_block(const IndexedRows& rows) {
  const int row = static_cast<int>(blockIdx.x);
  return row_of(rows.data, rows.indexes == nullptr ? row : rows.indexes[row], rows.stride);
}

}  // namespace

GRAFT_KERNEL(kMaxRowThreads, 1) map_rows(const MapRowsArgs args) {
  Strip strip(blockIdx.y, args.cols);
  strip.load(row_of_block(args.x));
  if (args.map == RowMap::kScale || args.map == RowMap::kScaleRows) {
    const float factor = args.map == RowMap::kScale
                             ? args.factor
                             : *row_of(args.operand, blockIdx.x, args.operand_stride);
    strip.update([=](float x) { return x * factor; });
  } else if (args.map == RowMap::kClamp) {
    strip.update([&](float x) { return clamped(x, args.low, args.high); });
  } else if (args.map != RowMap::kCopy) {
    const bool scales = args.map == RowMap::kScaleColumns;
    strip.update(strip.beside(args.operand),
                 [=](float x, float operand) { return scales ? x * operand : x + operand; });
  }
  strip.store(row_of_block(args.out));
}

GRAFT_KERNEL(kMaxRowThreads, 1) transpose_rows(const TransposeRowsArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int group_rows = static_cast<int>(gridDim.x) / args.num_groups;
  Strip strip(blockIdx.y, args.cols);
  strip.load(row_of(args.x, row, args.cols));
  strip.store(
      row_of(args.out, row % group_rows * args.num_groups + row / group_rows, args.out_cols));
}

GRAFT_KERNEL(kMaxRowThreads, 1) mix_rows(const MixRowsArgs args) {
  const int* rows = row_of(args.rows, blockIdx.x, args.count);
  const float* weights = row_of(args.weights, blockIdx.x, args.count);
  Strip sums(blockIdx.y, args.cols);
#pragma unroll 1
  for (int j = 0; j < args.count; ++j) {
    const float weight = weights[j];
    sums.update(sums.beside(row_of(args.x, rows[j], args.cols)),
                [=](float sum, float x) { return fmaf(weight, x, sum); });
  }
  sums.store(row_of(args.out, blockIdx.x, args.cols));
}

GRAFT_KERNEL(kMaxRowThreads, 1) scatter_columns(const ScatterColumnsArgs args) {
  float* out = row_of(args.out, blockIdx.x, args.out_cols);
  Strip strip(blockIdx.y, args.cols);
  strip.load(row_of(args.x, blockIdx.x, args.cols));
  strip.for_each([&](int col, float value) { out[args.places[col]] = value; });
}

}  // namespace graft::cuda
