#pragma once

#include <cstdint>

#include "backend/activation.h"

// The kernels of the row-wise ops. A strip is kStripColsPerThread * blockDim.x consecutive columns,
// and thread block (r, s) takes strip s of row r. If gridDim.y is 1, the block loops over all
// strips of its row.

namespace graft::cuda {

inline constexpr int kMaxRowThreads = 1024;
inline constexpr int kStripColsPerThread = 16;

// The norm weight for the rows from the previous segment's `end` up to this segment's `end`.
struct NormSegment {
  const float* weight;
  int end;
};

struct NormSegments {
  const NormSegment* segments;
  int count;
};

enum class RowUpdate : std::uint8_t { kNone, kAdd, kGate };

// Arguments of run_row_stages, which fuses up to three stages: update, norm and rounding. Each
// stage reads the previous stage's result and stores its own. Norm and rounding reduce over the
// row, so they need one thread block per row.
struct RowStagesArgs {
  float* x = nullptr;
  int rows = 0;
  int cols = 0;

  // x += operand, or x = gating(x, operand). A gating may have no operand.
  struct Update {
    RowUpdate kind = RowUpdate::kNone;
    Activation activation = Activation::kSilu;
    float limit = 0;  // infinite for none
    float up_offset = 0;
    const float* operand = nullptr;
  } update;

  // An RMS norm, skipped if `out` is null. Exactly one of `weight` and `by_segment` is set.
  struct Norm {
    float* out = nullptr;
    const float* weight = nullptr;
    const NormSegments* by_segment = nullptr;
    float eps = 0;
  } norm;

  // Rounding to FP16 as in round_rows(), skipped if `values` is null.
  struct Rounding {
    std::uint16_t* values = nullptr;
    float* scales = nullptr;
    const std::int32_t* order = nullptr;
    int cols = 0;
  } rounding;
};

enum class RowMap : std::uint8_t {
  kCopy,
  kScale,         // by `factor`
  kScaleRows,     // by operand[row * operand_stride]
  kScaleColumns,  // by operand[col]
  kShiftColumns,  // adds operand[col]
  kClamp,
};

// Rows of a matrix. Row r starts at data + indexes[r] * stride, or with no indexes at r * stride.
struct IndexedRows {
  float* data = nullptr;
  int stride = 0;
  const int* indexes = nullptr;
};

// The kernel map_rows: out[r, i] = map(x[r, i]) for i below `cols`.
struct MapRowsArgs {
  IndexedRows x;
  IndexedRows out;
  int cols = 0;
  RowMap map = RowMap::kCopy;
  const float* operand = nullptr;
  int operand_stride = 0;
  float factor = 0;
  float low = 0;
  float high = 0;
};

// The kernel transpose_rows, with gridDim.x rows.
struct TransposeRowsArgs {
  const float* x;
  float* out;
  int cols;
  int out_cols;
  int num_groups;
};

// The kernel mix_rows. `rows` and `weights` have `count` entries for each row of `out`.
struct MixRowsArgs {
  const float* x;
  const int* rows;
  const float* weights;
  float* out;
  int count;
  int cols;
};

// The kernel scatter_columns: out[r, places[i]] = x[r, i].
struct ScatterColumnsArgs {
  const float* x;
  const int* places;
  float* out;
  int cols;
  int out_cols;
};

// The kernel center_rows, with one block to a row.
struct CenterRowsArgs {
  const float* x;
  float* out;
  int cols;
};

}  // namespace graft::cuda
