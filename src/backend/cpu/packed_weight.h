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

// A weight repacked into the kernels' panels, at its stored bit width.
class PackedWeight final : public Weight {
 public:
  // Allocates the panels. matrix() is `layout` with their address, size and offsets filled in.
  PackedWeight(int rows, int cols, const PanelMatrix& layout, int line_cols, bool has_zeros);
  // The same for a `layout` whose size and offsets are already filled in.
  PackedWeight(int rows, int cols, const PanelMatrix& layout);

  [[nodiscard]] std::size_t size_bytes() const override;
  [[nodiscard]] int num_panels() const { return ceil_div(rows(), kPanelRows); }
  [[nodiscard]] const PanelMatrix& matrix() const { return matrix_; }
  [[nodiscard]] std::byte* panel(int index) const {
    return memory_.data() + index * matrix_.panel_bytes;
  }

  // The input column that each packed column multiplies, or -1 for padding. Empty if the columns
  // are not reordered.
  std::vector<std::int32_t> column_order;
  bool takes_int8 = false;
  // Set if the codebook is the sum of two integer tables: the same matrix with the second table.
  std::optional<PanelMatrix> second_pass;

 private:
  PanelMatrix matrix_;
  Buffer memory_;
};

// Lossless packing.
std::unique_ptr<PackedWeight> pack_blocks(const CanonicalWeight& weight);
std::unique_ptr<PackedWeight> pack_dense(const CanonicalWeight& weight);
std::unique_ptr<PackedWeight> pack_quantized(const CanonicalWeight& weight);

// Lossy packing of a dense weight.
std::unique_ptr<PackedWeight> pack_dense_as_int16(const CanonicalWeight& weight,
                                                  const KernelTable& kernels);
std::unique_ptr<PackedWeight> pack_dense_as_int8(const CanonicalWeight& weight,
                                                 const KernelTable& kernels);

}  // namespace graft::cpu
