#include "backend/cpu/cpu_backend.h"

#include "backend/cpu/linear.h"
#include "backend/cpu/packed_weight.h"
#include "backend/cpu/paged_attention.h"
#include "backend/cpu/whole_attention.h"
#include "backend/host/host_backend.h"

namespace graft {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(ThreadPool& threads, const cpu::KernelTable& kernels, bool int8_rounding)
      : HostBackend(threads, {kernels.max, kernels.exp_sum}, kernels.recurrent),
        kernels_(kernels),
        int8_rounding_(int8_rounding) {}

  [[nodiscard]] std::string_view name() const override { return kernels_.name; }

  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override {
    auto packed = pack(weight, use);
    const cpu::Encoding encoding = packed->matrix().encoding;
    packed->takes_int8 =
        int8_rounding_ &&
        (encoding == cpu::Encoding::kInt4 || encoding == cpu::Encoding::kInt8 ||
         encoding == cpu::Encoding::kCodebook || encoding == cpu::Encoding::kBlocks);
    return packed;
  }

  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int num_blocks) const override {
    return std::make_unique<cpu::PagedKvStore>(layout, num_blocks);
  }

  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override {
    return cpu::PagedKvStore::block_bytes(layout);
  }

  void linear(Tensor x, std::span<const LinearOp> ops) override {
    cpu::run_linear(x, ops, kernels_, pool(), arena());
  }

  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                    Activation activation) override {
    if (cpu::run_gated_linear(x, ops, gate, up, activation, kernels_, pool(), arena())) return;
    HostBackend::gated_linear(x, ops, gate, up, activation);
  }

  void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) override {
    const float* gains = values_of(weight).data();
    for_each_row(x,
                 [&](int row) { kernels_.rms_norm(x.row(row), gains, eps, x.cols, out.row(row)); });
  }

  void layer_norm(const LayerNormOp& op) override {
    for_each_row(op.x, [&](int row) {
      const NormSegment& run = *std::ranges::upper_bound(op.segments, row, {}, &NormSegment::end);
      kernels_.layer_norm({op.x.row(row), op.residual.rows > 0 ? op.residual.row(row) : nullptr,
                           values_from(run.weight, 0), values_from(run.bias, 0), op.eps, op.x.cols,
                           op.out.row(row)});
    });
  }

  void activate(Tensor x, Activation activation, Tensor multiplier) override {
    for_each_row(x, [&](int row) {
      kernels_.activate(activation, x.row(row), multiplier.rows > 0 ? multiplier.row(row) : nullptr,
                        x.cols);
    });
  }

  void attention(const AttentionOp& op, KvStore& store) override {
    static_cast<cpu::PagedKvStore&>(store).attend(op, kernels_, pool(), arena());
  }

  void whole_attention(const WholeAttentionOp& op) override {
    cpu::run_whole_attention(op, kernels_, pool(), arena());
  }

 private:
  [[nodiscard]] std::unique_ptr<cpu::PackedWeight> pack(const CanonicalWeight& weight,
                                                        WeightUse use) const {
    if (std::holds_alternative<BlockForm>(weight.form)) return cpu::pack_blocks(weight);
    const auto* dense = std::get_if<DenseForm>(&weight.form);
    if (dense == nullptr) return cpu::pack_quantized(weight);
    const bool may_round = use == WeightUse::kHead || use == WeightUse::kDequantized;
    if (may_round && int8_rounding_) return cpu::pack_dense_as_int8(weight, kernels_);
    const bool is_adapter = use == WeightUse::kAdapterA || use == WeightUse::kAdapterB;
    if (use == WeightUse::kPrefillLayer ||
        (is_adapter && (int8_rounding_ || dense->tensor.dtype == DType::kF32))) {
      return cpu::pack_dense_as_int16(weight, kernels_);
    }
    return cpu::pack_dense(weight);
  }

  const cpu::KernelTable& kernels_;
  bool int8_rounding_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(ThreadPool& pool, const cpu::KernelTable& kernels,
                                          bool int8_rounding) {
  return std::make_unique<CpuBackend>(pool, kernels, int8_rounding);
}

}  // namespace graft
