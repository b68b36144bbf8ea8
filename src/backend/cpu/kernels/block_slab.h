#pragma once

#include "backend/cpu/kernels/block_reader.h"
#include "backend/cpu/kernels/outliers.h"

// How both forms of block_matmul(), for vectors and for a matrix unit, read a slab of a weight.

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kSlabRuns = kSlabCols / kRunCols;
constexpr int kSlabGroups = kSlabCols / kMinBlockSize;
constexpr int kGroupVectors = kMaxTilePanels * kPanelVectors;

// The scale and minimum that apply to code - center.
template <BlockLayout kLayout>
GRAFT_INLINE GroupScale centered(GroupScale w) {
  if constexpr (kLayout.center != kLayout.zero) {
    w.minimum = multiply_add(w.scale, splat(kLayout.zero - kLayout.center), w.minimum);
  }
  return w;
}

// Columns [first_run, first_run + num_runs) * kRunCols of some panels.
struct Slab {
  const PanelMatrix* weight;
  PanelGroup panels;
  int num_panels;
  int first_run;
  int num_runs;
  const Int8Slab* x;
};

template <BlockLayout kLayout>
constexpr int kRunBytes = kLayout.record_bytes / kLayout.record_runs;

// A slab with one byte for each code and float scales, for several tokens to share.
struct UnpackedSlab {
  U8 quads[kSlabRuns * kRunQuads][kGroupVectors];
  GroupScale scales[kSlabGroups][kGroupVectors];
  int center;
  int run_bytes;  // as packed
};
static_assert(sizeof(UnpackedSlab) <= kMatmulScratchBytes);

template <BlockLayout kLayout>
[[gnu::noinline]] void unpack(const Slab slab, UnpackedSlab& __restrict out) {
  out.center = kLayout.center;
  out.run_bytes = kRunBytes<kLayout>;
  for (int run = 0; run < slab.num_runs; ++run) {
    for (int v = 0; v < slab.num_panels * kPanelVectors; ++v) {
      const RunReader<kLayout> reader(*slab.weight, slab.panels.panel_of(v), slab.first_run + run);
      GRAFT_UNROLL
      for (int quad = 0; quad < kRunQuads; ++quad) {
        out.quads[run * kRunQuads + quad][v] = reader.quad(v % kPanelVectors, quad);
      }
      GRAFT_UNROLL
      for (int group = 0; group < kLayout.run_groups; ++group) {
        out.scales[run * kLayout.run_groups + group][v] =
            centered<kLayout>(reader.scale(v % kPanelVectors, group));
      }
    }
  }
}

// `quad` holds the code of column `col`.
template <bool kHasMinimums>
GRAFT_INLINE void add_outlier(U8 quad, unsigned col, int center, const GroupScale& w, float x,
                              float* sums) {
  const F32 level = to_float(byte_of(as<U32>(quad), col % 4) - center);
  const F32 weight = kHasMinimums ? multiply_add(level, w.scale, -w.minimum) : level * w.scale;
  store(sums, multiply_add(weight, splat(x), load<F32>(sums)));
}

template <int kGroupQuads, bool kHasMinimums, int kPanels>
void add_outliers(const Slab slab, const UnpackedSlab& __restrict w, int num_tokens) {
  for_each_outlier(slab.x, num_tokens, [&](int token, unsigned col, float value) GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int v = 0; v < kPanels * kPanelVectors; ++v) {
      add_outlier<kHasMinimums>(w.quads[col / 4][v], col, w.center,
                                w.scales[col / 4 / kGroupQuads][v], value,
                                slab.panels.sums_of(token, v));
    }
  });
}

}  // namespace
}  // namespace graft::cpu::GRAFT_ISA
