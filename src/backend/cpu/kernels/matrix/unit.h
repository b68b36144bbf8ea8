#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

#ifdef GRAFT_HAS_TILES
#include "backend/cpu/kernels/matrix/amx_unit.h"
#else
#include "backend/cpu/kernels/matrix/i8mm_unit.h"
#endif

namespace graft::cpu::GRAFT_ISA {

// Calls on_unit() with the panels of `task` that make whole groups, if the weight suits the unit
// and there are enough tokens. The rest go to the base set's kernel, which gives the same bits.
template <class OnUnit>
GRAFT_INLINE void share_with_base(MatmulTask task, bool suits_unit,
                                  void (*on_base)(const MatmulTask&), const OnUnit& on_unit) {
  if (!suits_unit || task.num_tokens < kMinUnitTokens || task.num_panels < kMaxTilePanels) {
    return on_base(task);
  }
  const int num_left = task.num_panels % kMaxTilePanels;
  task.num_panels -= num_left;
  on_unit(task);
  task.first_panel += task.num_panels;
  task.sums += task.num_panels * kPanelRows;
  task.num_panels = num_left;
  if (num_left > 0) on_base(task);
}

}  // namespace graft::cpu::GRAFT_ISA
