#pragma once

#include <type_traits>

#include "backend/cpu/kernels/many_tiles.h"
#include "backend/cpu/kernels/outliers.h"

// How both forms of int8_matmul(), for vectors and for a matrix unit, read a slab of a weight.

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kSlabBlocks = kSlabCols / kMinBlockSize;
// The inner loop takes eight columns (an octet) at a time, as two groups of four (quads).
constexpr int kOctet = 8;

// Each source gives one quad of codes as bytes. `octet` points at a vector's part of a line.

struct ByteSource {
  static constexpr int kOctetBytes = 2 * kLineBytes;
  [[nodiscard]] GRAFT_INLINE static U8 quad(const std::byte* octet, int half) {
    return load<U8>(octet + half * kLineBytes);
  }
};

struct NibbleSource {
  static constexpr int kOctetBytes = kLineBytes;
  [[nodiscard]] GRAFT_INLINE static U8 quad(const std::byte* octet, int half) {
    return as<U8>((load<U32>(octet) >> (4 * half)) & 0x0F0F0F0F);
  }
};

struct TableSource {
  static constexpr int kOctetBytes = kLineBytes;
  explicit TableSource(const IntegerTable& integers) : table(repeat_16_bytes(integers.codes)) {}
  [[nodiscard]] GRAFT_INLINE U8 quad(const std::byte* octet, int half) const {
    return look_up_bytes(table, NibbleSource::quad(octet, half));
  }
  U8 table;
};

template <class Source>
GRAFT_INLINE const std::byte* octet_of(const PanelGroup& codes, int vector, std::ptrdiff_t octet) {
  return codes.panel_of(vector) + octet * Source::kOctetBytes +
         vector % kPanelVectors * kVectorBytes;
}

// What turns one vector's integer sums for one block into floats.
struct BlockScale {
  F32 scale;
  F32 zero;  // the zero point minus the dot product's center
};
using SlabScales = BlockScale[kMaxTilePanels * kPanelVectors][kSlabBlocks];

// One slab of a group of panels.
struct Slab {
  PanelGroup codes;
  const BlockScale (*scales)[kSlabBlocks];
  const Int8Slab* x;
  int cols;
  int block_size;
  PanelGroup upcoming;  // codes to prefetch meanwhile
  PrefetchRun next;     // in their place, with many tokens

  [[nodiscard]] GRAFT_INLINE Slab from(int token, int panel) const {
    return {codes.from(token, panel),
            scales + panel * kPanelVectors,
            x + token,
            cols,
            block_size,
            upcoming.from(0, panel),
            next};
  }
};

template <int kCenter, int kPanels, class Source>
GRAFT_INLINE void add_outliers(const Source source, const Slab slab, int num_tokens) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const int block_shift = __builtin_ctz(slab.block_size);
  for_each_outlier(slab.x, num_tokens, [&](int token, unsigned col, float value) GRAFT_LAMBDA {
    // All loads come before the stores, which might otherwise seem to alias them.
    F32 sums[kVectors];
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const U8 quad = source.quad(octet_of<Source>(slab.codes, v, col / kOctet), col / 4 % 2);
      const I32 code = byte_of(as<U32>(quad), col % 4) - kCenter;
      const BlockScale& w = slab.scales[v][col >> block_shift];
      sums[v] = multiply_add((to_float(code) - w.zero) * w.scale, splat(value),
                             load<F32>(slab.codes.sums_of(token, v)));
    }
    GRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(slab.codes.sums_of(token, v), sums[v]);
  });
}

template <int kPanels>
void load_slab_scales(const PanelMatrix& __restrict weight, const PanelGroup panels, int first_col,
                      int cols, float center, SlabScales& __restrict out) {
  const bool is_table = weight.encoding == Encoding::kCodebook;
  const float factor = weight.scale_factor * (is_table ? weight.integer_table.step : 1.0F);
  const float shift = is_table ? weight.integer_table.zero - center : -center;
  // A zero point common to all groups is written to `out` once, for the first slab.
  const bool loads_zeros = weight.zeros_offset != 0 || first_col == 0;
  int group = first_col / weight.group_size;
  for (int block = 0; block * weight.block_size < cols; ++block) {
    if (first_col + block * weight.block_size == (group + 1) * weight.group_size) ++group;
    prefetch_next_scales<kPanels>(weight, panels, group);
    for_each_scale<kPanels * kPanelVectors>(
        weight, panels, group,
        [&](int v, F32 scale) GRAFT_LAMBDA { out[v][block].scale = scale * factor; });
    if (!loads_zeros) continue;
    GRAFT_UNROLL
    for (int v = 0; v < kPanels * kPanelVectors; ++v) {
      out[v][block].zero = load_zeros(weight, panels.panel_of(v), group, v) + shift;
    }
  }
}

// Calls work(source, slab, first column, pass) for each slab of `panels`, with its scales loaded.
// A second pass follows the first slab by slab, so that memory is read throughout both.
template <int kPanels, class Source, class Work>
GRAFT_INLINE void for_each_slab(const MatmulTask& task, const PanelGroup& panels, float center,
                                const Work& work) {
  constexpr bool kHasTable = std::is_same_v<Source, TableSource>;
  const PanelMatrix& weight = *task.weight;
  const int num_passes = kHasTable && task.second_pass != nullptr ? 2 : 1;
  SlabScales scales[kHasTable ? 2 : 1];
  Slab slab{panels, nullptr, static_cast<const Int8Slab*>(task.x), 0, weight.block_size, panels};
  for (int col = 0; col < weight.cols; col += kSlabCols, slab.x += task.x_stride) {
    slab.cols = smaller(kSlabCols, weight.cols - col);
    for (int pass = 0; pass < num_passes; ++pass) {
      const PanelMatrix& matrix = pass == 0 ? weight : *task.second_pass;
      slab.codes = panels;
      slab.codes.data += weight.codes_offset + col / kOctet * Source::kOctetBytes;
      slab.scales = scales[pass];
      load_slab_scales<kPanels>(matrix, panels, col, slab.cols, center, scales[pass]);
      if constexpr (kHasTable) {
        work(TableSource(matrix.integer_table), slab, col, pass);
      } else {
        work(Source{}, slab, col, pass);
      }
    }
  }
}

// Writes a slab's codes to `scratch` as bytes, and returns where they are.
template <int kPanels, class Source>
PanelGroup unpack_slab(const Source source, PanelGroup codes, int cols, std::byte* scratch) {
  constexpr int kUnpackedBytes = kSlabCols * kPanelRows;
  for (int panel = 0; panel < kPanels; ++panel) {
    const std::byte* in = codes.from(0, panel).data;
    std::byte* out = scratch + panel * kUnpackedBytes;
    for (int col = 0; col < cols; col += kOctet) {
      GRAFT_UNROLL
      for (int offset = 0; offset < kLineBytes; offset += kVectorBytes) {
        const U8 low = source.quad(in + offset, 0);
        const U8 high = source.quad(in + offset, 1);
        store(out + offset, low);
        store(out + offset + kLineBytes, high);
      }
      in += Source::kOctetBytes;
      out += ByteSource::kOctetBytes;
    }
  }
  codes.data = scratch;
  codes.panel_stride_bytes = kUnpackedBytes;
  return codes;
}

}  // namespace
}  // namespace graft::cpu::GRAFT_ISA
