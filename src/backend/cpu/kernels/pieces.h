#pragma once

#include "backend/cpu/kernels/simd.h"

// How a row of any length is cut into vectors.

namespace graft::cpu::GRAFT_ISA {

// Up to kLanes consecutive values of a row.
struct Piece {
  int offset;
  int count;

  [[nodiscard]] GRAFT_INLINE F32 read(const float* row, float padding = 0.0F) const {
    F32 values = splat(padding);
    std::memcpy(&values, row + offset, count * sizeof(float));
    return values;
  }

  template <class T, class V>
  GRAFT_INLINE void write(T* row, V values) const {
    std::memcpy(row + offset, &values, count * sizeof(T));
  }
};

template <class Work>
GRAFT_INLINE void for_each_piece(int count, const Work& work) {
  int offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) work(Piece{offset, kLanes});
  if (offset < count) work(Piece{offset, count - offset});
}

}  // namespace graft::cpu::GRAFT_ISA
