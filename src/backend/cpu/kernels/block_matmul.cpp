#include <type_traits>

#include "backend/cpu/kernels/block_reader.h"
#include "backend/cpu/kernels/int8_dot.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/outliers.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kSlabRuns = kSlabCols / kRunCols;
constexpr int kSlabGroups = kSlabCols / kMinBlockSize;
constexpr int kGroupVectors = kMaxTilePanels * kPanelVectors;

// What the arithmetic depends on. Types that agree on it share their register tiles.
template <bool kIsWide, int kCols, bool kMinimums>
struct Groups {
  // Without a dot-product instruction, NarrowDot's 16 bits hold a group's centered products.
  using Dot = std::conditional_t<kIsWide, WideDot, NarrowDot>;
  static constexpr int kQuads = kCols / 4;
  static constexpr int kPerRun = kRunCols / kCols;
  static constexpr bool kHasMinimums = kMinimums;

  GRAFT_INLINE static typename Dot::Sums start(const Int8Slab::Block& x) {
    return as<typename Dot::Sums>(splat_word(x.centering));
  }

  // Adds a group to its run's total, which is in units of the run's activation scale.
  GRAFT_INLINE static F32 add(F32 total, bool is_first, typename Dot::Sums sums,
                              const GroupScale& w, const Int8Slab::Block& x) {
    const F32 products = to_float(Dot::finish(sums));
    total = is_first ? products * w.scale : multiply_add(products, w.scale, total);
    return kHasMinimums ? multiply_add(w.minimum, splat(x.negated_sum), total) : total;
  }

  GRAFT_INLINE static F32 add_outlier(F32 sums, U8 quad, unsigned col, int center,
                                      const GroupScale& w, float x) {
    const F32 level = to_float(byte_of(as<U32>(quad), col % 4) - center);
    const F32 weight = kHasMinimums ? multiply_add(level, w.scale, -w.minimum) : level * w.scale;
    return multiply_add(weight, splat(x), sums);
  }
};

template <BlockLayout kLayout>
using GroupsOf = Groups<kLayout.center == 128, kLayout.group_cols, kLayout.has_minimums>;

// The scale and minimum that apply to code - center.
template <BlockLayout kLayout>
GRAFT_INLINE GroupScale centered_scale(const RunReader<kLayout>& reader, int group) {
  GroupScale w = reader.scale(group);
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

// One token, with the codes unpacked in registers.
template <BlockLayout kLayout>
[[gnu::noinline]] void multiply_one(const Slab& slab) {
  using G = GroupsOf<kLayout>;
  using Dot = typename G::Dot;
  const Int8Slab& x = *slab.x;
  GroupScale scales[kGroupVectors][kSlabGroups];
  const int num_vectors = slab.num_panels * kPanelVectors;
  const auto reader_of = [&](int v, int run) GRAFT_LAMBDA {
    return RunReader<kLayout>(*slab.weight, slab.panels.panel_of(v), v % kPanelVectors,
                              slab.first_run + run);
  };
  for (int run = 0; run < slab.num_runs; ++run) {
    const std::ptrdiff_t ahead = (slab.first_run + run) * kRunBytes<kLayout> + kPrefetchBytes;
    for (int v = 0; v < num_vectors; ++v) {
      GRAFT_UNROLL
      for (int line = 0; line < kRunBytes<kLayout>; line += kPanelVectors * kLineBytes) {
        prefetch(slab.panels.panel_of(v), ahead + line + v % kPanelVectors * kLineBytes);
      }
      const RunReader<kLayout> reader = reader_of(v, run);
      const Int8Slab::Block* blocks = x.blocks + run * G::kPerRun;
      F32 total{};
      GRAFT_UNROLL
      for (int group = 0; group < G::kPerRun; ++group) {
        auto sums = G::start(blocks[group]);
        GRAFT_UNROLL
        for (int quad = group * G::kQuads; quad < (group + 1) * G::kQuads; ++quad) {
          sums = Dot::add(sums, Dot::prepare(reader.quad(quad)),
                          splat_quad(x.codes + run * kRunCols + quad * 4));
        }
        const GroupScale w = centered_scale(reader, group);
        scales[v][run * G::kPerRun + group] = w;
        total = G::add(total, group == 0, sums, w, blocks[group]);
      }
      float* out = slab.panels.sums_of(0, v);
      store(out, multiply_add(total, splat(blocks->scale), load<F32>(out)));
    }
  }
  for (int i = 0; i < x.num_outliers; ++i) {
    const unsigned col = x.outlier_cols[i];
    for (int v = 0; v < num_vectors; ++v) {
      const U8 quad = reader_of(v, static_cast<int>(col / kRunCols)).quad(col % kRunCols / 4);
      float* out = slab.panels.sums_of(0, v);
      store(out, G::add_outlier(load<F32>(out), quad, col, kLayout.center,
                                scales[v][col / kLayout.group_cols], x.outlier_values[i]));
    }
  }
}

// A slab with one byte for each code and float scales, for several tokens to share.
struct UnpackedSlab {
  U8 quads[kSlabRuns * kRunQuads][kGroupVectors];
  GroupScale scales[kSlabGroups][kGroupVectors];
  int center;
  int run_bytes;  // as packed
};
static_assert(sizeof(UnpackedSlab) <= kMatmulScratchBytes);

template <BlockLayout kLayout>
[[gnu::noinline]] void unpack(const Slab& slab, UnpackedSlab& __restrict out) {
  out.center = kLayout.center;
  out.run_bytes = kRunBytes<kLayout>;
  for (int run = 0; run < slab.num_runs; ++run) {
    for (int v = 0; v < slab.num_panels * kPanelVectors; ++v) {
      const RunReader<kLayout> reader(*slab.weight, slab.panels.panel_of(v), v % kPanelVectors,
                                      slab.first_run + run);
      GRAFT_UNROLL
      for (int quad = 0; quad < kRunQuads; ++quad) {
        out.quads[run * kRunQuads + quad][v] = reader.quad(quad);
      }
      GRAFT_UNROLL
      for (int group = 0; group < kLayout.run_groups; ++group) {
        out.scales[run * kLayout.run_groups + group][v] = centered_scale(reader, group);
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
  using Dot = typename G::Dot;
  constexpr int kVectors = kPanels * kPanelVectors;
  const auto for_each = [](const auto& work) GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) work(t, v);
    }
  };
  const PanelGroup panels = slab.panels.from(token, panel);
  const int first = panel * kPanelVectors;
  const Int8Slab* x = slab.x + token;
  for (int run = 0; run < slab.num_runs; ++run) {
    F32 totals[kTokens][kVectors];
    GRAFT_UNROLL
    for (int index = 0; index < G::kPerRun; ++index) {
      const int group = run * G::kPerRun + index;
      typename Dot::Sums sums[kTokens][kVectors];
      for_each([&](int t, int v) GRAFT_LAMBDA { sums[t][v] = G::start(x[t].blocks[group]); });
      GRAFT_UNROLL
      for (int step = 0; step < G::kQuads; ++step) {
        const int quad = group * G::kQuads + step;
        typename Dot::Codes codes[kVectors];
        GRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v)
          codes[v] = Dot::prepare(in_register(w.quads[quad][first + v]));
        GRAFT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const I8 values = splat_quad(x[t].codes + quad * 4);
          GRAFT_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[t][v] = Dot::add(sums[t][v], codes[v], values);
        }
      }
      for_each([&](int t, int v) GRAFT_LAMBDA {
        totals[t][v] = G::add(index == 0 ? F32{} : totals[t][v], index == 0, sums[t][v],
                              w.scales[group][first + v], x[t].blocks[group]);
      });
    }
    for_each([&](int t, int v) GRAFT_LAMBDA {
      float* out = panels.sums_of(t, v);
      const float scale = x[t].blocks[run * G::kPerRun].scale;
      store(out, multiply_add(totals[t][v], splat(scale), load<F32>(out)));
    });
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
void add_outliers(const Slab slab, const UnpackedSlab& __restrict w, int num_tokens) {
  for_each_outlier(slab.x, num_tokens, [&](int token, unsigned col, float value) GRAFT_LAMBDA {
    GRAFT_UNROLL
    for (int v = 0; v < kPanels * kPanelVectors; ++v) {
      float* out = slab.panels.sums_of(token, v);
      store(out, G::add_outlier(load<F32>(out), w.quads[col / 4][v], col, w.center,
                                w.scales[col / 4 / G::kQuads][v], value));
    }
  });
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
  add_outliers<G, kPanels>(slab, w, num_tokens);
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
