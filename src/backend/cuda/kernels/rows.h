#pragma once

#include <cstdint>

#include "backend/activation.h"

// The kernels of the row-wise ops. Block (r, s) takes strip s of row r. With one block to a row,
// that block takes all of its strips in turn.

namespace graft::cuda {

inline constexpr int kMaxRowThreads = 1024;
inline constexpr int kStripColsPerThread = 16;

// The rows from the previous segment's end up to this one's have this weight.
struct NormSegment {
  const float* weight;
  int end;
};

struct NormSegments {
  const NormSegment* segments;
  int count;
};

enum class RowUpdate : std::uint8_t { kNone, kAdd, kGate };

// The kernel run_row_stages, which runs up to three stages. Each takes the result of the one before
// it, and stores its own. The last two need one block to a row.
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

  // An RMS norm, unless `out` is null. One of the two kinds of weight is set.
  struct Norm {
    float* out = nullptr;
    const float* weight = nullptr;
    const NormSegments* by_segment = nullptr;
    float eps = 0;
  } norm;

  // What round_rows describes, unless `values` is null.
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
  kShiftColumns,  // likewise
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
