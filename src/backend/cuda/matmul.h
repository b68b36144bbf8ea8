#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/matmul.h"
#include "base/digest.h"

// Matmuls over a table of problems in device memory. linear() writes its table on the host, and an
// op whose rows are known only on the device has a kernel write it. Such an op takes view_of() each
// weight and segment_of() its terms when it is made, and includes both in a MatmulBounds. For a
// problem with one segment, the same MatmulSegment{0, INT_MAX} serves any number of tokens.

namespace graft::cuda {

class DeviceWeight final : public Weight {
 public:
  DeviceWeight(DeviceBuffer buffer, const WeightView& view, Digest order_digest)
      : Weight(view.rows, view.cols),
        buffer_(std::move(buffer)),
        view_(view),
        order_digest_(order_digest) {}

  [[nodiscard]] std::size_t size_bytes() const override { return buffer_.size_bytes(); }
  [[nodiscard]] const WeightView& view() const { return view_; }
  [[nodiscard]] const Digest& order_digest() const { return order_digest_; }

 private:
  DeviceBuffer buffer_;
  WeightView view_;
  Digest order_digest_;
};

// Of a weight that a CudaBackend made. Its pointers are the device's.
inline const WeightView& view_of(const Weight& weight) {
  return static_cast<const DeviceWeight&>(weight).view();
}

// Whether two weights in fragments can read the same HalfRows, if those are as wide as the larger
// `packed_cols`. It holds for all that have no column order.
inline bool share_column_order(const Weight& a, const Weight& b) {
  return static_cast<const DeviceWeight&>(a).order_digest() ==
         static_cast<const DeviceWeight&>(b).order_digest();
}

// Throws std::invalid_argument unless A and B are dense and were made as parts of an adapter.
MatmulSegment segment_of(const LinearSegment& segment);

// What the host must know of the weights that a table may name. All have the same number of
// columns, but they may differ in anything else.
struct MatmulBounds {
  // The weights of one layout.
  struct Layout {
    int max_rows = 0;  // 0 if there are none
    int max_rank = 0;
  };

  // `rank` is the largest among the adapters that may go with the weight.
  void include(const WeightView& weight, int rank);
  void include(const MatmulBounds& other);

  int cols = 0;
  Layout plain;
  Layout fragments;
  // The rest is about the weights in fragments.
  int max_packed_cols = 0;
  int max_parts = 0;
  std::uint32_t loops = 0;  // a bit for each of the kernel's main loops that they need
  std::int64_t num_weights = 0;
  std::int64_t num_row_blocks = 0;  // of all together
};

struct MatmulTable {
  const MatmulProblem* problems = nullptr;  // the device's pointer
  int num_problems = 0;                     // spare ones included
  // The most tokens of one problem. Blocks take 8, 16, 32, 64 or 128, and the least that covers
  // this is chosen, so cut long runs of rows into several problems if most runs are short.
  int max_tokens = 0;
  int max_segments = 1;      // of one problem
  int num_scratch_rows = 0;  // see MatmulProblem::first_scratch_row
  MatmulBounds bounds;
  std::span<const MatmulProblem> host_copy;  // if there is one, which allows a tighter grid
};

// Queues A x if there are adapters, and then the matmul: two launches for each layout that occurs.
// They depend on nothing but `table`. Scratch memory comes from the arena, and is given back.
//
// The bits of an output depend only on its row of x, its row of the weight, its segment's terms and
// the path.
void launch_matmuls(Stream& stream, Path path, const MatmulTable& table);

}  // namespace graft::cuda
