#include "backend/cpu/kernels/int8_dot.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/tiles.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kSlabBlocks = kSlabCols / kMinBlockSize;
// The inner loop takes eight columns at a time, as two quads.
constexpr int kOctet = 8;
// Up to this many tokens, unpacking the codes again for each costs less than storing them.
constexpr int kMaxDirectTokens = 4;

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
  explicit TableSource(const IntegerTable& integers) {
    for (int i = 0; i < kVectorBytes; ++i) table[i] = integers.codes[i % 16];
  }
  [[nodiscard]] GRAFT_INLINE U8 quad(const std::byte* octet, int half) const {
    return look_up_bytes(table, NibbleSource::quad(octet, half));
  }
  U8 table{};
};

// What turns one vector's integer sums for one block into floats.
struct BlockScale {
  F32 scale;
  F32 zero;  // less the Dot's center
};
using SlabScales = BlockScale[kMaxTilePanels * kPanelVectors][kSlabBlocks];

// One slab of a group of panels.
struct Slab {
  PanelGroup codes;
  const BlockScale (*scales)[kSlabBlocks];
  const Int8Slab* x;
  int num_blocks;
  int block_size;
  PanelGroup upcoming;  // codes to prefetch meanwhile

  [[nodiscard]] GRAFT_INLINE Slab from(int token, int panel) const {
    return {
        codes.from(token, panel), scales + panel * kPanelVectors, x + token, num_blocks, block_size,
        upcoming.from(0, panel)};
  }
};

template <class Dot, int kTokens, int kPanels, int kUpcomingOctetBytes, class Source>
[[gnu::noinline]] void multiply_tile(const Source source, const Slab& whole, int token, int panel) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const Slab slab = whole.from(token, panel);
  const int octets_per_block = slab.block_size / kOctet;
  for (int block = 0, octet = 0; block < slab.num_blocks; ++block) {
    typename Dot::Sums sums[kTokens][kVectors];
    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = Dot::start(slab.x[t].blocks[block]);
    }

    const int end = octet + octets_per_block;
    do {
      GRAFT_UNROLL
      for (int line = 0; line < kUpcomingOctetBytes; line += kLineBytes) {
        GRAFT_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          prefetch(slab.upcoming.panel_of(p * kPanelVectors), octet * kUpcomingOctetBytes + line);
        }
      }
      GRAFT_UNROLL
      for (int half = 0; half < 2; ++half) {
        typename Dot::Codes codes[kVectors];
        GRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int offset = octet * Source::kOctetBytes + v % kPanelVectors * kVectorBytes;
          codes[v] = Dot::prepare(source.quad(slab.codes.panel_of(v) + offset, half));
        }
        GRAFT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const auto quad = load<std::uint32_t>(slab.x[t].codes + octet * kOctet + half * 4);
          const I8 x = as<I8>(splat_word(quad));
          GRAFT_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[t][v] = Dot::add(sums[t][v], codes[v], x);
        }
      }
    } while (++octet < end);

    GRAFT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const F32 x_scale = splat(slab.x[t].blocks[block].scale);
      const F32 negated_sum = splat(slab.x[t].blocks[block].negated_sum);
      GRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const BlockScale& w = slab.scales[v][block];
        // Integers below 2^24 throughout, so this is exact.
        const F32 exact = multiply_add(w.zero, negated_sum, to_float(Dot::finish(sums[t][v])));
        float* out = slab.codes.sums_of(t, v);
        store(out, multiply_add(exact, w.scale * x_scale, load<F32>(out)));
      }
    }
  }
}

template <class Dot, int kMaxTokens, int kPanels, int kUpcomingOctetBytes, class Source>
void multiply_slab(const Source& source, const Slab& slab, int num_tokens) {
  constexpr int kTilePanels = panels_for(kMaxTileTokens, kPanels);
  for_each_token_tile<kMaxTokens>(num_tokens, [&](auto tokens, int first) {
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      multiply_tile<Dot, tokens.value, kTilePanels, kUpcomingOctetBytes>(source, slab, first,
                                                                         panel);
    }
  });
}

template <int kPanels>
void load_slab_scales(const PanelMatrix& weight, const PanelGroup& panels, int first_col,
                      int num_blocks, float center, SlabScales& out) {
  const bool is_table = weight.encoding == Encoding::kCodebook;
  const float step = is_table ? weight.integer_table.step : 1.0F;
  const float shift = is_table ? weight.integer_table.zero - center : -center;
  int group = first_col / weight.group_size;
  for (int block = 0; block < num_blocks; ++block) {
    if (first_col + block * weight.block_size == (group + 1) * weight.group_size) ++group;
    GRAFT_UNROLL
    for (int v = 0; v < kPanels * kPanelVectors; ++v) {
      out[v][block] = {load_scales(weight, panels.panel_of(v), group, v) * step,
                       load_zeros(weight, panels.panel_of(v), group, v) + shift};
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

template <class Dot, int kPanels, class Source>
void multiply_panels(const Source& source, const MatmulTask& task, const PanelGroup& panels) {
  constexpr int kOctetBytes = Source::kOctetBytes;
  constexpr bool kIsUnpacked = kOctetBytes == ByteSource::kOctetBytes;
  constexpr int kDirectTokens =
      kIsUnpacked || Dot::kMaxTokens < kMaxDirectTokens ? Dot::kMaxTokens : kMaxDirectTokens;
  const PanelMatrix& weight = *task.weight;
  SlabScales scales;
  Slab slab{panels, scales, static_cast<const Int8Slab*>(task.x), 0, weight.block_size, panels};
  for (int col = 0; col < weight.cols; col += kSlabCols, slab.x += task.x_stride) {
    const int cols = smaller(kSlabCols, weight.cols - col);
    slab.num_blocks = cols >> __builtin_ctz(weight.block_size);
    slab.codes = panels;
    slab.codes.data += weight.codes_offset + col / kOctet * kOctetBytes;
    slab.upcoming.data = slab.codes.data + kPrefetchBytes;
    load_slab_scales<kPanels>(weight, panels, col, slab.num_blocks, Dot::kCenter, scales);
    if (kIsUnpacked || task.num_tokens <= kDirectTokens) {
      multiply_slab<Dot, kDirectTokens, kPanels, kOctetBytes>(source, slab, task.num_tokens);
    } else {
      slab.codes = unpack_slab<kPanels>(source, slab.codes, cols, task.scratch);
      multiply_slab<Dot, Dot::kMaxTokens, kPanels, kOctetBytes>(ByteSource{}, slab,
                                                                task.num_tokens);
    }
  }
}

template <class Dot, class Source>
void multiply(const Source& source, const MatmulTask& task) {
  for_each_panel_group(task, [&](auto count, const PanelGroup& panels) {
    multiply_panels<Dot, count.value>(source, task, panels);
  });
}

}  // namespace

void int8_matmul(const MatmulTask& task) {
  const PanelMatrix& weight = *task.weight;
  if (weight.encoding == Encoding::kInt4) return multiply<NarrowDot>(NibbleSource{}, task);
  if (weight.encoding == Encoding::kInt8) return multiply<WideDot>(ByteSource{}, task);
  const TableSource source(weight.integer_table);
  if (weight.integer_table.is_narrow) return multiply<NarrowDot>(source, task);
  multiply<WideDot>(source, task);
}

}  // namespace graft::cpu::GRAFT_ISA
