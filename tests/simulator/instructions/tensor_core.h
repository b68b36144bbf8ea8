// The arithmetic that mma and wgmma share.
//
// A fragment is one register that holds an 8 x 8 matrix of 16-bit floats. Lane 4r + i has columns
// 2i and 2i + 1 of row r, so in memory a fragment is simply that matrix, row after row.
#pragma once

#include <cstdint>

#include "machine/warp.h"

namespace graft::sim {

inline constexpr int kFragmentRowBytes = 16;

inline uint8_t* fragment_row(Row& fragment, int row) {
  return reinterpret_cast<uint8_t*>(fragment.lanes) + row * kFragmentRowBytes;
}

void transpose_fragment(Row& fragment);

// The A operand of an mma: 16 rows by 8 * num_steps inputs (the K dimension).
class LeftTile {
 public:
  // Fragment 2s + h has rows 8h to 8h + 7 and inputs 8s to 8s + 7. `num_steps` is 1 or 2.
  LeftTile(const Row* const* fragments, int num_steps, bool is_bfloat);

  // d = this * b + c, for 8 columns. Row n of fragment b[s] has inputs 8s to 8s + 7 of column n.
  // In c[j] and d[j], lane 4r + i has row r + 8 * (j / 2) and column 2i + j % 2. They may overlap.
  //
  // The sum is a chain of FMAs. With GRAFT_SIM_EXACT it instead models the tensor cores' truncating
  // summation (see Card).
  void multiply(const Row* const* b, const Row* const* c, Row* const* d) const;

 private:
  alignas(32) float values_[4][8][8];  // By fragment, row and input.
  int num_steps_;
  bool is_bfloat_;
};

// The fault that GRAFT_SIM_WRONG_SUMS injects: adds 1 to every sum in the register.
void spoil(Row& sums);

}  // namespace graft::sim
