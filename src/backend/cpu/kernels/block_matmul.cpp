#include <type_traits>

#include "backend/cpu/kernels/block_slab.h"
#include "backend/cpu/kernels/int8_dot.h"
#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// The arithmetic of one run. Types that agree on these parameters share their register tiles.
template <bool kIsWide, int kCols, bool kHasMinimums>
struct Groups {
  // Without a dot-product instruction, NarrowDot's 16 bits hold a group's centered products.
  using Dot = std::conditional_t<kIsWide, WideDot, NarrowDot>;
  using Sums = typename Dot::Sums;
  static constexpr int kQuads = kCols / 4;
  static constexpr int kPerRun = kRunCols / kCols;
  static constexpr bool kMinimums = kHasMinimums;

  // Adds run `run` of the tokens' slabs to a tile of `out`. quad_of(vector, quad) and
  // scale_of(vector, group) give the weights, with indexes within the tile and the run.
  template <int kTokens, int kVectors, class QuadOf, class ScaleOf>
  GRAFT_INLINE static void add_run(const Int8Slab* x, std::ptrdiff_t run, const QuadOf& quad_of,
                                   const ScaleOf& scale_of, const PanelGroup& out) {
    F32 totals[kTokens][kVectors]{};  // in units of the run's activation scale
    GRAFT_UNROLL
    for (int group = 0; group < kPerRun; ++group) {
      const std::ptrdiff_t block = run * kPerRun + group;
      Sums sums[kTokens][kVectors];
      for_each_sum<kTokens, kVectors>([&](int t, int v) GRAFT_LAMBDA {
        sums[t][v] = as<Sums>(splat_word(x[t].blocks[block].centering));
      });
      GRAFT_UNROLL
      for (int step = 0; step < kQuads; ++step) {
        const int quad = group * kQuads + step;
        typename Dot::Codes codes[kVectors];
        GRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = Dot::prepare(quad_of(v, quad));
        for_each_sum<kTokens, kVectors>([&](int t, int v) GRAFT_LAMBDA {
          sums[t][v] =
              Dot::add(sums[t][v], codes[v], splat_quad(x[t].codes + run * kRunCols + quad * 4));
        });
      }
      for_each_sum<kTokens, kVectors>([&](int t, int v) GRAFT_LAMBDA {
        const GroupScale w = scale_of(v, group);
        const F32 products = to_float(Dot::finish(sums[t][v]));
        F32& total = totals[t][v];
        total = group == 0 ? products * w.scale : multiply_add(products, w.scale, total);
        if (kHasMinimums)
          total = multiply_add(w.minimum, splat(x[t].blocks[block].negated_sum), total);
      });
    }
    for_each_sum<kTokens, kVectors>([&](int t, int v) GRAFT_LAMBDA {
      float* sums = out.sums_of(t, v);
      const F32 scale = splat(x[t].blocks[run * kPerRun].scale);
      store(sums, multiply_add(totals[t][v], scale, load<F32>(sums)));
    });
  }
};

template <BlockLayout kLayout>
using GroupsOf = Groups<kLayout.center == 128, kLayout.group_cols, kLayout.has_minimums>;

// One token, with the codes unpacked in registers.
template <BlockLayout kLayout>
[[gnu::noinline]] void multiply_one(const Slab slab) {
  using G = GroupsOf<kLayout>;
  GroupScale scales[kMaxTilePanels][kSlabGroups][kPanelVectors];
  for (int run = 0; run < slab.num_runs; ++run) {
    for (int p = 0; p < slab.num_panels; ++p) {
      const PanelGroup panel = slab.panels.from(0, p);
      GRAFT_UNROLL
      for (int line = 0; line < kRunBytes<kLayout>; line += kLineBytes) {
        prefetch(panel.data, (slab.first_run + run) * kRunBytes<kLayout> + kPrefetchBytes + line);
      }
      const RunReader<kLayout> reader(*slab.weight, panel.data, slab.first_run + run);
      GroupScale(*own)[kPanelVectors] = scales[p] + run * G::kPerRun;
      G::template add_run<1, kPanelVectors>(
          slab.x, run, [&](int v, int quad) GRAFT_LAMBDA { return reader.quad(v, quad); },
          [&](int v, int group)
              GRAFT_LAMBDA { return own[group][v] = centered<kLayout>(reader.scale(v, group)); },
          panel);
    }
  }
  for (int i = 0; i < slab.x->num_outliers; ++i) {
    const unsigned col = slab.x->outlier_cols[i];
    for (int p = 0; p < slab.num_panels; ++p) {
      const PanelGroup panel = slab.panels.from(0, p);
      const RunReader<kLayout> reader(*slab.weight, panel.data, slab.first_run + col / kRunCols);
      GRAFT_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        add_outlier<kLayout.has_minimums>(reader.quad(v, col % kRunCols / 4), col, kLayout.center,
                                          scales[p][col / kLayout.group_cols][v],
                                          slab.x->outlier_values[i], panel.sums_of(0, v));
      }
    }
  }
}

// The packed lines that the tiles of one slab prefetch between them, a few at a time.
struct Upcoming {
  std::ptrdiff_t offset;  // in each panel
  std::ptrdiff_t end;
};

template <class G, int kTokens, int kPanels>
[[gnu::noinline]] void multiply_tile(const Slab& slab, const UnpackedSlab& w, int token, int panel,
                                     Upcoming& upcoming) {
  const PanelGroup panels = slab.panels.from(token, panel);
  const int first = panel * kPanelVectors;
  const Int8Slab* x = slab.x + token;
  for (int run = 0; run < slab.num_runs; ++run) {
    G::template add_run<kTokens, kPanels * kPanelVectors>(
        x, run,
        [&](int v, int quad)
            GRAFT_LAMBDA { return in_register(w.quads[run * kRunQuads + quad][first + v]); },
        [&](int v, int group) GRAFT_LAMBDA {  // Copied whole, the struct would go through the stack
                                              // in 16-byte pieces.
          const GroupScale& own = w.scales[run * G::kPerRun + group][first + v];
          return GroupScale{own.scale, own.minimum};
        },
        panels);
    // The hardware prefetcher misses x's short strided reads.
    GRAFT_UNROLL
    for (int offset = 0; offset < kTokens * int{sizeof(Int8Slab)} / 2; offset += kLineBytes) {
      prefetch(x + kTokens, run * (kTokens * sizeof(Int8Slab) / 2) + offset);
    }
    if (upcoming.offset < upcoming.end) {
      GRAFT_UNROLL
      for (int p = 0; p < kMaxTilePanels; ++p) {
        prefetch(slab.panels.data, p * slab.panels.panel_stride_bytes + upcoming.offset);
        prefetch(slab.panels.data,
                 p * slab.panels.panel_stride_bytes + upcoming.offset + kLineBytes);
      }
      upcoming.offset += 2 * kLineBytes;
    }
  }
}

template <class G, int kPanels>
[[gnu::noinline]] void multiply_unpacked(const Slab& slab, const UnpackedSlab& w, int num_tokens) {
  // A tile has two accumulators for each output: its group's and its run's.
  constexpr int kTokens = kAccumulators >= 12 ? 3 : 1;
  constexpr int kTilePanels = panels_for(2 * kTokens, kPanels);
  Upcoming upcoming{std::ptrdiff_t{slab.first_run + kSlabRuns} * w.run_bytes};
  upcoming.end = upcoming.offset + kSlabRuns * w.run_bytes + 4 * kLineBytes;
  for_each_token_tile<kTokens>(num_tokens, [&](auto tokens, int first) {
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      multiply_tile<G, tokens.value, kTilePanels>(slab, w, first, panel, upcoming);
    }
  });
  add_outliers<G::kQuads, G::kMinimums, kPanels>(slab, w, num_tokens);
}

template <BlockLayout kLayout>
void multiply(const MatmulTask& task) {
  const int num_runs = task.weight->cols / kRunCols;
  auto& unpacked = *reinterpret_cast<UnpackedSlab*>(task.scratch);
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    Slab slab{task.weight, panels, count.value, 0, 0, static_cast<const Int8Slab*>(task.x)};
    for (; slab.first_run < num_runs; slab.first_run += kSlabRuns, slab.x += task.x_stride) {
      slab.num_runs = smaller(kSlabRuns, num_runs - slab.first_run);
      if (task.num_tokens == 1) {
        multiply_one<kLayout>(slab);
      } else {
        unpack<kLayout>(slab, unpacked);
        multiply_unpacked<GroupsOf<kLayout>, count.value>(slab, unpacked, task.num_tokens);
      }
    }
  });
}

}  // namespace

void block_matmul(const MatmulTask& task) {
  with_block_layout(*task.weight, [&](auto index) { multiply<kBlockLayouts[index.value]>(task); });
}

void sum_groups(const PanelMatrix& weight, Int8Slab* x, std::ptrdiff_t slab_stride) {
  const BlockLayout& layout = kBlockLayouts[weight.block_layout];
  const bool is_wide = layout.center == 128;
  const auto center = static_cast<std::uint32_t>(is_wide ? 128 - WideDot::kCenter : layout.center);
  const bool has_16_bit_sums = !is_wide && std::is_same_v<NarrowDot::Sums, U16>;
  for (int first = 0; first < weight.cols; first += kSlabCols, x += slab_stride) {
    const int cols = smaller(kSlabCols, weight.cols - first);
    const float scales[kSlabRuns] = {x->blocks[0].scale, x->blocks[(cols - 1) / kRunCols].scale};
    for (int col = 0, group = 0; col < cols; col += layout.group_cols, ++group) {
      I32 sums{};
      for (int i = col; i < col + layout.group_cols; i += kLanes) sums += load_i8(x->codes + i);
      const auto four = fold_to_four<std::uint32_t>(as<U32>(-sums), kAdd);
      const std::uint32_t low = four[0] + four[1];
      const std::uint32_t high = four[2] + four[3];
      x->blocks[group] = {scales[col / kRunCols],
                          static_cast<float>(static_cast<std::int32_t>(low + high)),
                          has_16_bit_sums ? ((center * low) & 0xFFFF) | ((center * high) << 16)
                                          : center * (low + high)};
    }
  }
}

}  // namespace graft::cpu::GRAFT_ISA
