#include "backend/cpu/kernels/int8_dot.h"
#include "backend/cpu/kernels/int8_slab.h"
#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// Up to this many tokens, unpacking the codes in registers costs less than unpacking to scratch.
constexpr int kMaxDirectTokens = 4;

// A register tile of sums over one block. For each octet it prefetches kUpcomingOctetBytes of each
// of the slab's `upcoming` panels or, if that is 0, a step of its `next`.
template <class Dot, int kTokens, int kPanels, int kUpcomingOctetBytes>
struct Tile {
  static constexpr int kVectors = kPanels * kPanelVectors;

  template <class Work>
  GRAFT_INLINE static void for_each(const Work& work) {
    for_each_sum<kTokens, kVectors>(work);
  }

  // Resets the accumulators, and sums over columns [begin, end).
  template <class Source>
  GRAFT_INLINE void sum(const Source& source, const Slab& slab, int block, int begin, int end) {
    for_each([&](int t, int v) GRAFT_LAMBDA { sums[t][v] = Dot::start(slab.x[t].blocks[block]); });
    std::ptrdiff_t octet = begin / kOctet;
    do {
      GRAFT_UNROLL
      for (int line = 0; line < kUpcomingOctetBytes; line += kLineBytes) {
        GRAFT_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          prefetch(slab.upcoming.panel_of(p * kPanelVectors), octet * kUpcomingOctetBytes + line);
        }
      }
      if constexpr (kUpcomingOctetBytes == 0) slab.next(octet);
      if constexpr (kTokens >= kMaxDirectTokens) {
        // Prefetch the next tile's x, whose short strided reads the hardware prefetcher misses.
        constexpr std::ptrdiff_t kStep = kTokens * sizeof(Int8Slab) / (2 * kSlabCols / kOctet) + 1;
        prefetch(slab.x + kTokens, 2 * octet * kStep);
        prefetch(slab.x + kTokens, (2 * octet + 1) * kStep);
      }
      // With few tokens, holding all of x takes fewer registers than holding all of the codes.
      constexpr int kHeld = kTokens <= 2 ? 1 : kVectors;
      GRAFT_UNROLL
      for (int first = 0; first < kVectors; first += kHeld) {
        add_quad<kHeld>(source, slab, first, octet, 0);
        add_quad<kHeld>(source, slab, first, octet, 1);
      }
    } while (++octet < end / kOctet);
  }

  template <int kHeld, class Source>
  GRAFT_INLINE void add_quad(const Source& source, const Slab& slab, int first_vector,
                             std::ptrdiff_t octet, int half) {
    typename Dot::Codes codes[kHeld];
    GRAFT_UNROLL
    for (int v = 0; v < kHeld; ++v) {
      codes[v] =
          Dot::prepare(source.quad(octet_of<Source>(slab.codes, first_vector + v, octet), half));
    }
    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const I8 x = splat_quad(slab.x[t].codes + octet * kOctet + half * 4);
      GRAFT_UNROLL
      for (int v = 0; v < kHeld; ++v) {
        sums[t][first_vector + v] = Dot::add(sums[t][first_vector + v], codes[v], x);
      }
    }
  }

  // Adds the block to the float sums. earlier(t, v) is the integer sum of the block's earlier
  // columns, for a block that takes two calls of sum().
  template <class Earlier>
  GRAFT_INLINE void flush(const Slab& slab, int block, const Earlier& earlier) const {
    PanelGroup out = slab.codes;
    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t, out.sums += out.sums_token_stride) {
      out.sums = opaque(out.sums);
      const Int8Slab::Block x = slab.x[t].blocks[block];
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const BlockScale& w = slab.scales[v][block];
        // Integers below 2^24 throughout, so this is exact.
        const F32 exact = multiply_add(w.zero, splat(x.negated_sum),
                                       to_float(Dot::finish(sums[t][v]) + earlier(t, v)));
        store(out.sums_of(0, v),
              multiply_add(exact, w.scale * x.scale, load<F32>(out.sums_of(0, v))));
      }
    }
  }

  typename Dot::Sums sums[kTokens][kVectors];
};

template <class Dot, int kTokens, int kPanels, int kUpcomingOctetBytes, class Source>
[[gnu::noinline]] void multiply_tile(const Source source, const Slab& whole, int token, int panel) {
  const Slab slab = whole.from(token, panel);
  Tile<Dot, kTokens, kPanels, kUpcomingOctetBytes> tile;
  if (Dot::kMaxCols < kMaxBlockSize && smaller(slab.block_size, slab.cols) > Dot::kMaxCols) {
    I32 first_run[kTokens][tile.kVectors];
    tile.sum(source, slab, 0, 0, kRunCols);
    tile.for_each([&](int t, int v)
                      GRAFT_LAMBDA { first_run[t][v] = Dot::finish(tile.sums[t][v]); });
    tile.sum(source, slab, 1, kRunCols, slab.cols);
    tile.flush(slab, 0, [&](int t, int v) GRAFT_LAMBDA { return first_run[t][v]; });
    return;
  }
  for (int block = 0, col = 0; col < slab.cols; ++block, col += slab.block_size) {
    tile.sum(source, slab, block, col, smaller(slab.cols, col + slab.block_size));
    tile.flush(slab, block, [](int /*t*/, int /*v*/) GRAFT_LAMBDA { return I32{}; });
  }
}

template <class Dot, int kMaxTokens, int kPanels, int kUpcomingOctetBytes, class Source>
void multiply_slab(const Source& source, const Slab& slab, int num_tokens) {
  for_each_token_tile<kMaxTokens>(num_tokens, [&](auto tokens, int first) {
    // With few tokens the kernel is memory-bound, and is fastest reading all panels together.
    constexpr int kTilePanels =
        panels_for(tokens.value <= 2 ? tokens.value : kMaxTileTokens, kPanels);
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      multiply_tile<Dot, tokens.value, kTilePanels, kUpcomingOctetBytes>(source, slab, first,
                                                                         panel);
    }
  });
  add_outliers<Dot::kCenter, kPanels>(source, slab, num_tokens);
}

// The slab's codes are bytes.
template <class Dot, int kPanels>
void multiply_many(const MatmulTask& task, const PanelGroup& panels, const SlabPlace& place,
                   Slab slab) {
  constexpr int kTilePanels = panels_for(kMaxTileTokens, kPanels);
  constexpr int kOutlierTokens = 24;  // few enough that their sums are still in the L1 cache
  int num_finished = 0;
  for_each_of_many_tiles<Dot::kMaxTokens, kPanels>(
      task, panels, place, [&](auto tokens, int first, PrefetchRun next) {
        slab.next = next;
        for (int panel = 0; panel < kPanels; panel += kTilePanels) {
          multiply_tile<Dot, tokens.value, kTilePanels, 0>(ByteSource{}, slab, first, panel);
        }
        const int end = first + tokens.value;
        if (end - num_finished < kOutlierTokens && end < task.num_tokens) return;
        add_outliers<Dot::kCenter, kPanels>(ByteSource{}, slab.from(num_finished, 0),
                                            end - num_finished);
        num_finished = end;
      });
}

template <class Dot, int kPanels, class Source>
void multiply_panels(const MatmulTask& task, const PanelGroup& panels) {
  constexpr int kOctetBytes = Source::kOctetBytes;
  constexpr bool kIsUnpacked = kOctetBytes == ByteSource::kOctetBytes;
  constexpr int kDirectTokens =
      kIsUnpacked || Dot::kMaxTokens < kMaxDirectTokens ? Dot::kMaxTokens : kMaxDirectTokens;
  const PanelMatrix& weight = *task.weight;
  const auto multiply_one = [&](const Source& source, Slab& slab, int col, int pass) GRAFT_LAMBDA {
    const int cols = slab.cols;
    slab.upcoming.data = slab.codes.data + kPrefetchBytes;
    if (slab.upcoming.data >= panels.data + weight.panel_bytes)
      slab.upcoming.data += weight.codes_offset;
    if constexpr (std::is_same_v<Source, TableSource>) {
      if (task.second_pass != nullptr && task.num_tokens == 1) {
        // Each pass prefetches half of the next slab, so that memory is never idle.
        slab.upcoming.data += pass * kSlabCols / kOctet * kOctetBytes / 2;
        return multiply_slab<Dot, 1, kPanels, kOctetBytes / 2>(source, slab, 1);
      }
    }
    if (task.num_tokens >= kManyTokens) {
      if (!kIsUnpacked) slab.codes = unpack_slab<kPanels>(source, slab.codes, cols, task.scratch);
      multiply_many<Dot, kPanels>(
          task, panels, {col, kSlabCols, kSlabCols / kOctet * kOctetBytes, cols / kOctet}, slab);
    } else if (kIsUnpacked || task.num_tokens <= kDirectTokens) {
      multiply_slab<Dot, kDirectTokens, kPanels, kOctetBytes>(source, slab, task.num_tokens);
    } else {
      slab.codes = unpack_slab<kPanels>(source, slab.codes, cols, task.scratch);
      multiply_slab<Dot, Dot::kMaxTokens, kPanels, kOctetBytes>(ByteSource{}, slab,
                                                                task.num_tokens);
    }
  };
  for_each_slab<kPanels, Source>(task, panels, Dot::kCenter, multiply_one);
}

template <class Dot, class Source>
void multiply(const MatmulTask& task) {
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    multiply_panels<Dot, count.value, Source>(task, panels);
  });
}

}  // namespace

void int8_matmul(const MatmulTask& task) {
  const PanelMatrix& weight = *task.weight;
  if (weight.encoding == Encoding::kInt4) return multiply<NarrowDot, NibbleSource>(task);
  if (weight.encoding == Encoding::kInt8) return multiply<WideDot, ByteSource>(task);
  if (weight.integer_table.is_narrow) return multiply<NarrowDot, TableSource>(task);
  multiply<WideDot, TableSource>(task);
}

}  // namespace graft::cpu::GRAFT_ISA
