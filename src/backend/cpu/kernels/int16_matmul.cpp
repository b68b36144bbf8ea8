#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"
#include "backend/cpu/kernels/tiles.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// The largest Euclidean norm of a slab's codes before rounding, which adds at most 8 to it. The
// dot product of two slabs is then below 2^31, by the Cauchy-Schwarz inequality.
constexpr float kMaxNorm = 46300.0F;
constexpr float kMaxCode = 32767.0F;

// One slab of a group of panels.
struct Slab {
  PanelGroup codes;
  std::ptrdiff_t scales_offset;  // from a panel's codes
  const Int16Slab* x;
  int num_lines;
  std::ptrdiff_t upcoming_offset;  // from a panel's codes to those that are read next
};

// A tile prefetches one upcoming line of each panel for every kLinesPerPrefetch that it reads,
// starting at `first_upcoming`. A slab's tiles thus share the work, and spread it over their time.
template <int kTokens, int kPanels, int kLinesPerPrefetch>
[[gnu::noinline]] void multiply_tile(const Slab& slab, int token, int panel, int first_upcoming) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const PanelGroup codes = slab.codes.from(token, panel);
  const Int16Slab* x = slab.x + token;
  I32 sums[kTokens][kVectors] = {};
  const auto add_line = [&](std::ptrdiff_t line) GRAFT_LAMBDA {
    I16 pairs[kVectors];
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      pairs[v] = prepare_int16_pairs(
          load<I16>(codes.panel_of(v) + line * kLineBytes + v % kPanelVectors * kVectorBytes));
    }
    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const auto pair = as<I16>(splat_word(load<std::uint32_t>(x[t].codes + 2 * line)));
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = add_int16_dot(sums[t][v], pairs[v], pair);
    }
  };
  std::ptrdiff_t upcoming = slab.upcoming_offset + first_upcoming * kLineBytes;
  std::ptrdiff_t line = 0;
  do {
    GRAFT_UNROLL
    for (int p = 0; p < kPanels; ++p) prefetch(codes.panel_of(p * kPanelVectors), upcoming);
    upcoming += kLineBytes;
    GRAFT_UNROLL
    for (int i = 0; i < kLinesPerPrefetch; ++i) add_line(line + i);
    line += kLinesPerPrefetch;
  } while (line < slab.num_lines);

  for_each_sum<kTokens, kVectors>([&](int t, int v) GRAFT_LAMBDA {
    const auto scales =
        load<F32>(codes.panel_of(v) + slab.scales_offset + v % kPanelVectors * kVectorBytes);
    float* out = codes.sums_of(t, v);
    store(out, multiply_add(to_float(sums[t][v]), scales * x[t].scale, load<F32>(out)));
  });
}

template <int kPanels>
void multiply_slab(const Slab& slab, int num_tokens) {
  // One panel, as an adapter's A has, needs more tokens to hide the dot product's latency.
  constexpr int kMaxTokens =
      smaller(12, kAccumulators / kPanelVectors / panels_for(kMaxTileTokens, kPanels));
  for_each_token_tile<kMaxTokens>(num_tokens, [&](auto tokens, int first) {
    constexpr int kTilePanels = panels_for(tokens.value, kPanels);
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      multiply_tile<tokens.value, kTilePanels, 1>(slab, first, panel, 0);
    }
  });
}

}  // namespace

void int16_matmul(const MatmulTask& task) {
  const PanelMatrix& weight = *task.weight;
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    Slab slab{panels, 0, static_cast<const Int16Slab*>(task.x)};
    for (int col = 0; col < weight.cols; col += kInt16SlabCols, slab.x += task.x_stride) {
      const std::ptrdiff_t offset = weight.codes_offset + col / 2 * kLineBytes;
      slab.codes.data = panels.data + offset;
      slab.scales_offset = col / kInt16SlabCols * kLineBytes - offset;
      slab.num_lines = smaller(kInt16SlabCols, weight.cols - col) / 2;
      slab.upcoming_offset = kPrefetchBytes;
      multiply_slab<count.value>(slab, task.num_tokens);
    }
  });
}

void round_to_int16(const float* x, int count, Int16Slab* out, std::ptrdiff_t slab_stride) {
  for (; count > 0; count -= kInt16SlabCols, x += kInt16SlabCols, out += slab_stride) {
    const int cols = smaller(kInt16SlabCols, count);
    I32 magnitudes{};
    RowSum squares;
    for_each_piece(cols, [&](Piece piece) GRAFT_LAMBDA {
      const F32 values = piece.read(x);
      magnitudes = larger(magnitudes, as<I32>(values) & 0x7FFFFFFF);
      squares.add_product(values, values);
    });
    const auto largest = as<float>(fold<std::int32_t>(magnitudes, kLarger));
    // Where the squares could overflow or vanish, a bound on the norm stands in for it.
    const float step = largest > 1e-15F && largest < 1e15F
                           ? larger(__builtin_sqrtf(squares.total()) / kMaxNorm, largest / kMaxCode)
                           : largest * (16 / kMaxNorm);
    const float inverse = step > 1e-37F ? 1.0F / step : 0.0F;
    for_each_piece(cols, [&](Piece piece) GRAFT_LAMBDA {
      const F32 biased = multiply_add(piece.read(x), splat(inverse), splat(kRoundingBias));
      piece.write(out->codes, __builtin_convertvector(as<U32>(biased), LaneU16));
    });
    out->scale = largest < kInfinity ? step : __builtin_nanf("");
  }
}

}  // namespace graft::cpu::GRAFT_ISA
