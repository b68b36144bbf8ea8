#include "backend/cpu/kernels/block_slab.h"
#include "backend/cpu/kernels/matrix/unit.h"

// block_matmul() with its integer sums on a matrix unit, for the types with two groups in a run.
// The float operations are the vector form's.

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kGroupCols = kRunCols / 2;

template <bool kHasMinimums>
[[gnu::noinline]] void multiply_slab(const MatrixUnit& unit, const Slab slab, const UnpackedSlab& w,
                                     int num_tokens) {
  const F32 center = splat(static_cast<float>(w.center));
  F32 firsts[MatrixUnit::kTokens][kUnitVectors] = {};  // of a run's first group
  const auto add_group = [&](int group, const auto& for_each) GRAFT_LAMBDA {
    const auto add_as = [&](bool is_first) GRAFT_LAMBDA {
      for_each([&](unsigned token, int v, I32 sums) GRAFT_LAMBDA {
        const Int8Slab::Block& x = slab.x[token].blocks[group];
        const GroupScale& own = w.scales[group][v];
        F32& first = firsts[token % MatrixUnit::kTokens][v];
        // Integers below 2^24 throughout, so this is exact.
        const F32 products = multiply_add(center, splat(x.negated_sum), to_float(sums));
        F32 total = is_first ? products * own.scale : multiply_add(products, own.scale, first);
        if (kHasMinimums) total = multiply_add(own.minimum, splat(x.negated_sum), total);
        if (is_first) {
          first = total;
        } else {
          float* out = slab.panels.sums_of(token, v);
          store(out, multiply_add(total, splat(x.scale), load<F32>(out)));
        }
      });
    };
    if (group % 2 == 0) return add_as(true);
    add_as(false);
  };
  unit.multiply({slab.x, reinterpret_cast<const std::byte*>(w.quads), kLineBytes, sizeof w.quads[0],
                 slab.num_runs * kRunCols},
                add_group);
  add_outliers<kGroupCols / 4, kHasMinimums, kMaxTilePanels>(slab, w, num_tokens);
}

void multiply(const MatmulTask& task) {
  const int num_runs = task.weight->cols / kRunCols;
  auto& unpacked = *reinterpret_cast<UnpackedSlab*>(task.scratch);
  const MatrixUnit unit(task.num_tokens, kGroupCols);
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    Slab slab{task.weight, panels, count.value, 0, 0, static_cast<const Int8Slab*>(task.x)};
    for (; slab.first_run < num_runs; slab.first_run += kSlabRuns, slab.x += task.x_stride) {
      slab.num_runs = smaller(kSlabRuns, num_runs - slab.first_run);
      with_block_layout(*task.weight, [&](auto index) {
        constexpr BlockLayout kLayout = kBlockLayouts[index.value];
        if constexpr (kLayout.group_cols == kGroupCols) {
          unpack<kLayout>(slab, unpacked);
          multiply_slab<kLayout.has_minimums>(unit, slab, unpacked, task.num_tokens);
        }
      });
    }
  });
}

}  // namespace

void block_matmul(const MatmulTask& task) {
  share_with_base(task, kBlockLayouts[task.weight->block_layout].group_cols == kGroupCols,
                  GRAFT_BASE_ISA::kernels().block_matmul, multiply);
}

void sum_groups(const PanelMatrix& weight, Int8Slab* x, std::ptrdiff_t slab_stride) {
  GRAFT_BASE_ISA::kernels().sum_groups(weight, x, slab_stride);
}

}  // namespace graft::cpu::GRAFT_ISA
