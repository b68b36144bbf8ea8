#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/many_tiles.h"
#include "backend/cpu/kernels/pieces.h"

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
};

// With kIsOneOfMany a tile prefetches `next`, and otherwise its own panels.
template <int kTokens, int kPanels, bool kIsOneOfMany>
[[gnu::noinline]] void multiply_tile(const Slab& slab, int token, int panel,
                                     PrefetchRun next = {}) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const PanelGroup codes = slab.codes.from(token, panel);
  const Int16Slab* x = slab.x + token;
  I32 sums[kTokens][kVectors] = {};
  std::ptrdiff_t line = 0;
  do {
    if constexpr (kIsOneOfMany) {
      next(line);
      prefetch(x + kTokens, line * (kTokens * 4 + 1));
    } else {
      GRAFT_UNROLL
      for (int p = 0; p < kPanels; ++p)
        prefetch(codes.panel_of(p * kPanelVectors), line * kLineBytes + kPrefetchBytes);
    }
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
  } while (++line < slab.num_lines);

  F32 scales[kVectors];
  GRAFT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    scales[v] =
        load<F32>(codes.panel_of(v) + slab.scales_offset + v % kPanelVectors * kVectorBytes);
  }
  PanelGroup out = codes;
  GRAFT_UNROLL
  for (int t = 0; t < kTokens; ++t, out.sums += out.sums_token_stride) {
    out.sums = opaque(out.sums);
    const float x_scale = x[t].scale;
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(out.sums_of(0, v),
            multiply_add(to_float(sums[t][v]), scales[v] * x_scale, load<F32>(out.sums_of(0, v))));
    }
  }
}

template <int kPanels>
void multiply_slab(const MatmulTask& task, const PanelGroup& panels, int col, const Slab& slab) {
  const auto multiply = [&](auto tokens, int first, auto... next) {
    constexpr int kTilePanels = panels_for(tokens.value, kPanels);
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      multiply_tile<tokens.value, kTilePanels, sizeof...(next) != 0>(slab, first, panel, next...);
    }
  };
  if constexpr (kPanels == 1) {
    // One panel, as an adapter's A has, needs more tokens to hide the dot product's latency.
    for_each_token_tile<smaller(12, kAccumulators / kPanelVectors)>(task.num_tokens, multiply);
  } else if (task.num_tokens < kManyTokens) {
    for_each_token_tile<kMaxTileTokens>(task.num_tokens, multiply);
  } else {
    const SlabPlace place{col, kInt16SlabCols, kInt16SlabCols / 2 * kLineBytes, slab.num_lines};
    for_each_of_many_tiles<kMaxTileTokens, kPanels>(task, panels, place, multiply);
  }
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
      multiply_slab<count.value>(task, panels, col, slab);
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
      piece.write(out->codes, to_u16(as<U32>(biased)));
    });
    out->scale = largest < kInfinity ? step : __builtin_nanf("");
  }
}

}  // namespace graft::cpu::GRAFT_ISA
