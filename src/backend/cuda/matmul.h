#pragma once

#include <cstdint>
#include <span>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/matmul.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/rows.h"
#include "base/digest.h"

// Grouped matmuls over a table of problems in device memory. linear() builds its table on the host.
// An op whose rows are known only on the device, such as MoE, has a kernel write the table. For
// such an op, call view_of() on each weight and segment_of() on its adapter terms at load time, and
// include both in a MatmulBounds. For a problem with one segment, MatmulSegment{0, INT_MAX} serves
// any number of tokens.

namespace graft::cuda {

class DeviceWeight final : public Weight {
 public:
  DeviceWeight(Device& device, const PackedWeight& packed)
      : Weight(packed.shape().rows, packed.shape().cols),
        buffer_(device.upload_bytes(packed.bytes())),
        view_(packed.view_at(buffer_.as())),
        order_digest_(packed.order_digest()),
        is_lossy_(packed.is_lossy()) {}

  [[nodiscard]] std::size_t size_bytes() const override { return buffer_.size_bytes(); }
  [[nodiscard]] const WeightView& view() const { return view_; }
  [[nodiscard]] const Digest& order_digest() const { return order_digest_; }
  [[nodiscard]] bool is_lossy() const { return is_lossy_; }

 private:
  DeviceBuffer buffer_;
  WeightView view_;
  Digest order_digest_;
  bool is_lossy_;
};

// `weight` must come from a CudaBackend. The view holds device pointers.
inline const WeightView& view_of(const Weight& weight) {
  return static_cast<const DeviceWeight&>(weight).view();
}

// Whether two fragment-layout weights can read the same HalfRows, provided that the rows are as
// wide as the larger `packed_cols`. True for any two weights without a column order.
inline bool share_column_order(const Weight& a, const Weight& b) {
  return static_cast<const DeviceWeight&>(a).order_digest() ==
         static_cast<const DeviceWeight&>(b).order_digest();
}

// Throws std::invalid_argument unless A and B are dense and were made as parts of an adapter.
MatmulSegment segment_of(const LinearSegment& segment);

// Upper bounds over the weights that a problem table may refer to, from which the host sizes the
// launches. The weights must have the same number of columns, but may differ in anything else.
struct MatmulBounds {
  // The weights of one layout.
  struct Layout {
    int max_rows = 0;  // 0 if there are none
    int max_rank = 0;
  };

  // `rank` is the largest LoRA rank of any adapter that may be applied to the weight.
  void include(const WeightView& weight, int rank);
  void include(const MatmulBounds& other);

  int cols = 0;
  Layout plain;
  Layout fragments;
  // The remaining members cover only fragment-layout weights.
  int max_packed_cols = 0;
  int max_parts = 0;
  std::uint32_t loops = 0;  // a bit for each main loop (decoder) that the weights need
  std::int64_t num_weights = 0;
  std::int64_t num_row_blocks = 0;  // summed over the weights
};

struct MatmulTable {
  const MatmulProblem* problems = nullptr;  // the device's pointer
  int num_problems = 0;                     // including unused ones
  // The most tokens in one problem. It selects the smallest token tile (8, 16, 32, 64 or 128) that
  // covers it, so if most problems are short, split the long ones into several problems.
  int max_tokens = 0;
  int max_segments = 1;      // of one problem
  int num_scratch_rows = 0;  // see MatmulProblem::first_scratch_row
  MatmulBounds bounds;
  // What the problems' half_x point into, by MatmulProblem::half_input. At most kMaxHalfInputs.
  std::span<const HalfRows> half_inputs;
  // Set if the host wrote the problems. This allows a tighter grid, and an early start.
  std::span<const MatmulProblem> host_copy;
};

// Queues the LoRA shrink (A x) if there are adapters, and then the matmul: at most two kernels per
// weight layout in the table. The launches depend only on `table`. Scratch memory comes from the
// arena and is released on return.
//
// The bits of an output depend only on its row of x, its row of the weight, its segment's terms and
// the path.
void launch_matmuls(Stream& stream, Path path, const MatmulTable& table);

}  // namespace graft::cuda
