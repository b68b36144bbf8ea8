#include "backend/cpu/kernels/int8_slab.h"
#include "backend/cpu/kernels/matrix/unit.h"

// int8_matmul() with its integer sums on a matrix unit. The float operations are the vector form's.

namespace graft::cpu::GRAFT_ISA {
namespace {

// The codes of `slab` are bytes.
[[gnu::noinline]] void multiply_slab(const MatrixUnit& unit, const Slab slab, int num_tokens) {
  const auto add_block = [&](int block, const auto& for_each) GRAFT_LAMBDA {
    for_each([&](int token, int v, I32 sums) GRAFT_LAMBDA {
      const Int8Slab::Block& x = slab.x[token].blocks[block];
      const BlockScale& w = slab.scales[v][block];
      const F32 exact = multiply_add(w.zero, splat(x.negated_sum), to_float(sums));
      float* out = slab.codes.sums_of(token, v);
      store(out, multiply_add(exact, w.scale * x.scale, load<F32>(out)));
    });
  };
  unit.multiply({slab.x, slab.codes.data, slab.codes.panel_stride_bytes, kLineBytes, slab.cols},
                add_block);
  add_outliers<0, kMaxTilePanels>(ByteSource{}, slab, num_tokens);
}

template <class Source>
void multiply(const MatmulTask& task) {
  const MatrixUnit unit(task.num_tokens, task.weight->block_size);
  const auto multiply_one = [&](const Source& source, Slab& slab, int /*col*/,
                                int /*pass*/) GRAFT_LAMBDA {
    if constexpr (Source::kOctetBytes != ByteSource::kOctetBytes) {
      slab.codes = unpack_slab<kMaxTilePanels>(source, slab.codes, slab.cols, task.scratch);
    }
    multiply_slab(unit, slab, task.num_tokens);
  };
  for_each_panel_group(task, [&](auto /*count*/, const PanelGroup& panels) {
    for_each_slab<kMaxTilePanels, Source>(task, panels, 0, multiply_one);
  });
}

}  // namespace

void int8_matmul(const MatmulTask& task) {
  const PanelMatrix& weight = *task.weight;
  const bool suits_unit = weight.block_size >= kMinUnitBlockSize &&
                          weight.cols % smaller(weight.block_size, kRunCols) == 0;
  share_with_base(task, suits_unit, GRAFT_BASE_ISA::kernels().int8_matmul,
                  [&](const MatmulTask& part) {
                    if (weight.encoding == Encoding::kInt4) return multiply<NibbleSource>(part);
                    if (weight.encoding == Encoding::kInt8) return multiply<ByteSource>(part);
                    multiply<TableSource>(part);
                  });
}

}  // namespace graft::cpu::GRAFT_ISA
