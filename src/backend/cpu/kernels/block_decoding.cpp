#include "backend/cpu/kernels/block_reader.h"
#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

template <BlockLayout kLayout>
GRAFT_INLINE void decode_run(const RunReader<kLayout> reader, int vector, std::byte* out) {
  constexpr unsigned kGroupQuads = kLayout.group_cols / 4;
  for (unsigned group = 0; group < kLayout.run_groups; ++group) {
    const GroupScale w = reader.scale(vector, group);
    for (unsigned index = group * kGroupQuads; index < (group + 1) * kGroupQuads; ++index) {
      const U32 quad = as<U32>(reader.quad(vector, index));
      GRAFT_UNROLL
      for (unsigned i = 0; i < 4; ++i, out += kLineBytes) {
        store(out, w.scale * to_float(byte_of(quad, i) - kLayout.zero) - w.minimum);
      }
    }
  }
}

}  // namespace

void decode_blocks(const PanelMatrix& weight, const std::byte* panel, int begin, int end,
                   std::byte* out) {
  with_block_layout(weight, [&](auto index) {
    for (int col = begin; col < end; col += kRunCols) {
      for (int v = 0; v < kPanelVectors; ++v) {
        decode_run<kBlockLayouts[index.value]>(
            {weight, panel, static_cast<unsigned>(col / kRunCols)}, v,
            out + (col - begin) * kLineBytes + v * kVectorBytes);
      }
    }
  });
}

}  // namespace graft::cpu::GRAFT_ISA
