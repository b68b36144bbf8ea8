#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/many_tiles.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

// The columns processed between loading and storing the accumulators. A slab of four panels,
// decoded to float32, exactly fills the scratch.
constexpr int kFloatSlabCols = kMatmulScratchBytes / kMaxTilePanels / kLineBytes;

// With many tokens, a slab is this many lines of each panel, which stay in the L1 cache.
constexpr int kResidentLines = 128;

// A decoder converts one vector of a panel to floats, within one quantization group. operand(line,
// lane, i) is the weight that multiplies the line's i-th 32-bit word of x. Above kMaxDirectTokens,
// decoding again for each tile costs more than decoding the slab to float32 once.

template <int kColumns>
struct Decoder {
  static constexpr int kLineCols = kColumns;
  static constexpr int kLineOperands = kColumns;
  static constexpr int kMaxDirectTokens = 1 << 30;
  static constexpr bool kHasGroups = false;

  GRAFT_INLINE static F32 accumulate(F32 x, F32 w, F32 sums) { return multiply_add(x, w, sums); }
};

struct F32Decoder : Decoder<1> {
  GRAFT_INLINE static F32 operand(const std::byte* line, int lane, int /*i*/) {
    return load<F32>(line + lane * 4);
  }
};

struct F16Decoder : Decoder<2> {
  GRAFT_INLINE static F32 operand(const std::byte* line, int lane, int i) {
    return load_f16(line + (i * kPanelRows + lane) * 2);
  }
};

struct Bf16Decoder : Decoder<2> {
#ifdef GRAFT_HAS_BF16_DOT
  static constexpr int kLineOperands = 1;
  GRAFT_INLINE static F32 operand(const std::byte* line, int lane, int /*i*/) {
    return load<F32>(line + lane * 4);
  }
  GRAFT_INLINE static F32 accumulate(F32 x, F32 w, F32 sums) { return add_bf16_dot(x, w, sums); }
#else
  GRAFT_INLINE static F32 operand(const std::byte* line, int lane, int i) {
    const U32 pairs = load<U32>(line + lane * 4);
    return as<F32>(i == 0 ? pairs << 16 : high_halves(line + lane * 4));
  }
#endif
};

struct Fp8Decoder : Decoder<4> {
  static constexpr int kMaxDirectTokens = kMaxTileTokens;
  static constexpr bool kHasGroups = true;

  GRAFT_INLINE void start_group(const PanelMatrix& /*weight*/, F32 scales, F32 /*zeros*/) {
    scale = scales * kE4M3Factor;
  }
  [[nodiscard]] GRAFT_INLINE F32 operand(const std::byte* line, int lane, int i) const {
    return load_scaled_e4m3(line, (i * kPanelRows + lane) / kLanes) * scale;
  }
  F32 scale;
};

template <int kBits, bool kIsTable>
struct IntegerDecoder : Decoder<32 / kBits> {
  static constexpr int kMaxDirectTokens = 1;
  static constexpr bool kHasGroups = true;

  GRAFT_INLINE void start_group(const PanelMatrix& weight, F32 scales, F32 zeros) {
    scale = scales * weight.scale_factor;
    zero = zeros;
    table = weight.table;
  }
  [[nodiscard]] GRAFT_INLINE F32 operand(const std::byte* line, int lane, int i) const {
    const U32 codes = load<U32>(line + lane * 4) >> (i % 4 * 8 + i / 4 * 4);
    if constexpr (kIsTable) return look_up_floats(table, codes) * scale;
    return (to_float(as<I32>(codes & ((1U << kBits) - 1))) - zero) * scale;
  }
  F32 scale;
  F32 zero;
  const float* table;
};

// Columns [begin, end) of a group of panels.
struct Slab {
  const PanelMatrix* weight;
  PanelGroup panels;
  int begin;
  int end;
  const float* x;  // the first token's first word in the slab
  std::ptrdiff_t x_stride;
  std::ptrdiff_t prefetch_bytes;
};

// Calls work(decoders, offset of a line in its panel, number of the line in the slab).
template <class D, int kVectors, class Work>
GRAFT_INLINE void for_each_line(const Slab& slab, const PanelGroup& panels, const Work& work) {
  const PanelMatrix& weight = *slab.weight;
  D decoders[kVectors];
  auto offset =
      static_cast<std::ptrdiff_t>(weight.codes_offset) + slab.begin / D::kLineCols * kLineBytes;
  std::ptrdiff_t line = 0;
  int group = D::kHasGroups ? slab.begin / weight.group_size : 0;
  for (int col = slab.begin; col < slab.end; ++group) {
    if constexpr (D::kHasGroups) {
      prefetch_next_scales<kVectors / kPanelVectors>(weight, panels, group);
      for_each_scale<kVectors>(weight, panels, group, [&](int v, F32 scales) GRAFT_LAMBDA {
        decoders[v].start_group(weight, scales, load_zeros(weight, panels.panel_of(v), group, v));
      });
    }
    const int end = D::kHasGroups ? smaller(slab.end, (group + 1) * weight.group_size) : slab.end;
    do {
      work(decoders, offset, line++);
      offset += kLineBytes;
      col += D::kLineCols;
    } while (col < end);
  }
}

// With kIsOneOfMany a tile prefetches `next`, and otherwise its own panels.
template <class D, int kTokens, int kPanels, bool kIsOneOfMany = false>
[[gnu::noinline]] void multiply_tile(const Slab& slab, int token, int panel,
                                     PrefetchRun next = {}) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const PanelGroup panels = slab.panels.from(token, panel);
  const float* x = slab.x + token * slab.x_stride;
  if constexpr (kTokens == kMaxTileTokens) {
    // The next tile's rows of x are short runs far apart, which no hardware prefetcher follows.
    constexpr int kLines = kIsOneOfMany ? kResidentLines : kFloatSlabCols / D::kLineCols;
    constexpr int kShareBytes = kLines * D::kLineOperands * 4 / kMaxTilePanels;
    for (int t = kTokens; t < 2 * kTokens; ++t) {
      for (int offset = 0; offset < kPanels * kShareBytes; offset += kLineBytes) {
        prefetch(x, t * slab.x_stride * 4 + panel * kShareBytes + offset);
      }
    }
  }
  F32 sums[kTokens][kVectors];
  GRAFT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[t][v] = load<F32>(panels.sums_of(t, v));
  }

  for_each_line<D, kVectors>(slab, panels, [&](const D* decoders, auto offset, auto line) {
    if constexpr (kIsOneOfMany) {
      next(line);
    } else {
      GRAFT_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        prefetch(panels.panel_of(p * kPanelVectors), offset + slab.prefetch_bytes);
      }
    }
    GRAFT_UNROLL
    for (int i = 0; i < D::kLineOperands; ++i) {
      F32 w[kVectors];
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        w[v] = decoders[v].operand(panels.panel_of(v) + offset, v % kPanelVectors * kLanes, i);
      }
      GRAFT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const auto word = load<std::uint32_t>(x + t * slab.x_stride + line * D::kLineOperands + i);
        GRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[t][v] = D::accumulate(as<F32>(splat_word(word)), w[v], sums[t][v]);
        }
      }
    }
  });

  GRAFT_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(panels.sums_of(t, v), sums[t][v]);
  }
}

template <class D, int kPanels>
void multiply_slab(const Slab& slab, int num_tokens) {
  constexpr int kMaxTokens =
      D::kMaxDirectTokens < kMaxTileTokens ? D::kMaxDirectTokens : kMaxTileTokens;
  for_each_token_tile<kMaxTokens>(num_tokens, [&](auto tokens, int first) {
    // A group's scales take as many registers as another token's sums.
    constexpr int kTilePanels = panels_for(tokens.value + (D::kHasGroups ? 1 : 0), kPanels);
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      multiply_tile<D, tokens.value, kTilePanels>(slab, first, panel);
    }
  });
}

constexpr int kDecodedBytes = kFloatSlabCols * kLineBytes;

// Multiplies by a slab that was decoded to float32 in `scratch`, with panels kDecodedBytes apart.
template <int kPanels>
void multiply_decoded(const Slab& slab, int num_tokens, const std::byte* scratch) {
  constexpr PanelMatrix kDecoded{.encoding = Encoding::kF32};
  Slab decoded{&kDecoded, slab.panels, 0, slab.end - slab.begin, slab.x, slab.x_stride, 512};
  decoded.panels.data = scratch;
  decoded.panels.panel_stride_bytes = kDecodedBytes;
  multiply_slab<F32Decoder, kPanels>(decoded, num_tokens);
}

template <class D, int kPanels>
void decode_and_multiply_slab(const Slab& slab, int num_tokens, std::byte* scratch) {
  for (int panel = 0; panel < kPanels; ++panel) {
    const PanelGroup in = slab.panels.from(0, panel);
    std::byte* out = scratch + panel * kDecodedBytes;
    for_each_line<D, kPanelVectors>(slab, in, [&](const D* decoders, auto offset, auto line) {
      prefetch(in.data, offset + slab.prefetch_bytes);
      GRAFT_UNROLL
      for (int i = 0; i < D::kLineCols; ++i) {
        GRAFT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          store(out + (line * D::kLineCols + i) * kLineBytes + v * kVectorBytes,
                decoders[v].operand(in.data + offset, v * kLanes, i));
        }
      }
    });
  }
  multiply_decoded<kPanels>(slab, num_tokens, scratch);
}

#ifndef GRAFT_BASE_ISA
void multiply_blocks(const MatmulTask& task) {
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    for (int col = 0; col < task.weight->cols; col += kFloatSlabCols) {
      const int end = smaller(col + kFloatSlabCols, task.weight->cols);
      for (int panel = 0; panel < count.value; ++panel) {
        decode_blocks(*task.weight, panels.from(0, panel).data, col, end,
                      task.scratch + panel * kDecodedBytes);
      }
      const float* x = static_cast<const float*>(task.x) + col;
      multiply_decoded<count.value>({task.weight, panels, col, end, x, task.x_stride},
                                    task.num_tokens, task.scratch);
    }
  });
}
#endif

// For unquantized weights.
template <class D, int kPanels>
void multiply_many(const MatmulTask& task, const PanelGroup& panels) {
  constexpr int kCols = kResidentLines * D::kLineCols;
  constexpr int kTilePanels = panels_for(kMaxTileTokens, kPanels);
  for (int col = 0; col < task.weight->cols; col += kCols) {
    const float* x = static_cast<const float*>(task.x) + col / D::kLineCols * D::kLineOperands;
    const Slab slab{task.weight, panels,       col, smaller(col + kCols, task.weight->cols),
                    x,           task.x_stride};
    const SlabPlace place{col, kCols, kResidentLines * kLineBytes, (slab.end - col) / D::kLineCols};
    for_each_of_many_tiles<kMaxTileTokens, kPanels>(
        task, panels, place, [&](auto tokens, int first, PrefetchRun next) {
          for (int panel = 0; panel < kPanels; panel += kTilePanels) {
            multiply_tile<D, tokens.value, kTilePanels, true>(slab, first, panel, next);
          }
        });
  }
}

template <class D>
void multiply(const MatmulTask& task) {
  // A single token tile reads each line once, so a short prefetch distance is enough. With several
  // tiles there is time to prefetch a whole slab ahead.
  const std::ptrdiff_t prefetch_bytes = task.num_tokens <= kMaxTileTokens
                                            ? kPrefetchBytes
                                            : kFloatSlabCols / D::kLineCols * kLineBytes;
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    if constexpr (!D::kHasGroups && count.value > 1) {
      if (task.num_tokens >= kManyTokens) return multiply_many<D, count.value>(task, panels);
    }
    for (int col = 0; col < task.weight->cols; col += kFloatSlabCols) {
      const float* x = static_cast<const float*>(task.x) + col / D::kLineCols * D::kLineOperands;
      const int end = smaller(col + kFloatSlabCols, task.weight->cols);
      const Slab slab{task.weight, panels, col, end, x, task.x_stride, prefetch_bytes};
      if constexpr (D::kHasGroups) {
        if (task.num_tokens > D::kMaxDirectTokens) {
          decode_and_multiply_slab<D, count.value>(slab, task.num_tokens, task.scratch);
          continue;
        }
      }
      multiply_slab<D, count.value>(slab, task.num_tokens);
    }
  });
}

}  // namespace

void float_matmul(const MatmulTask& task) {
#ifdef GRAFT_BASE_ISA  // to which this set adds only the BF16 dot product
  if (task.weight->encoding == Encoding::kBf16) return multiply<Bf16Decoder>(task);
  GRAFT_BASE_ISA::kernels().float_matmul(task);
#else
  switch (task.weight->encoding) {
    case Encoding::kF32:
      return multiply<F32Decoder>(task);
    case Encoding::kF16:
      return multiply<F16Decoder>(task);
    case Encoding::kBf16:
      return multiply<Bf16Decoder>(task);
    case Encoding::kFp8:
      return multiply<Fp8Decoder>(task);
    case Encoding::kInt8:
      return multiply<IntegerDecoder<8, false>>(task);
    case Encoding::kInt4:
      return multiply<IntegerDecoder<4, false>>(task);
    case Encoding::kCodebook:
      return multiply<IntegerDecoder<4, true>>(task);
    case Encoding::kBlocks:
      return multiply_blocks(task);
    case Encoding::kInt16:
      __builtin_trap();
  }
#endif
}

}  // namespace graft::cpu::GRAFT_ISA
