#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "backend/cpu/kernel_table.h"
#include "backend/operands.h"
#include "base/buffer.h"
#include "quant/canonical.h"

namespace graft::cpu {

// A weight in the kernels' panels, as wide as it was stored.
class PackedWeight final : public Weight {
 public:
  // Allocates the panels, and completes `layout` with their size and place.
  PackedWeight(int rows, int cols, const PanelMatrix& layout, int line_cols, bool has_zeros);

  [[nodiscard]] std::size_t size_bytes() const override;
  [[nodiscard]] int num_panels() const { return ceil_div(rows(), kPanelRows); }
  [[nodiscard]] const PanelMatrix& matrix() const { return matrix_; }
  [[nodiscard]] std::byte* panel(int index) const {
    return memory_.data() + index * matrix_.panel_bytes;
  }

  // The input column that each packed column multiplies, or -1 for padding. Empty if they agree.
  std::vector<std::int32_t> column_order;
  bool takes_int8 = false;
  // For a codebook that is the sum of two integer tables: the same codes with the second.
  std::optional<PanelMatrix> second_pass;

 private:
  PanelMatrix matrix_;
  Buffer memory_;
};

// These change no value.
std::unique_ptr<PackedWeight> pack_dense(const CanonicalWeight& weight);
std::unique_ptr<PackedWeight> pack_quantized(const CanonicalWeight& weight);

// These round a dense weight.
std::unique_ptr<PackedWeight> pack_dense_as_bf16(const CanonicalWeight& weight,
                                                 const KernelTable& kernels);
std::unique_ptr<PackedWeight> pack_dense_as_int8(const CanonicalWeight& weight,
                                                 const KernelTable& kernels);

}  // namespace graft::cpu
