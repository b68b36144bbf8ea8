#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/cuda/kernels/matmul.h"
#include "base/digest.h"
#include "quant/canonical.h"

// Lays weights out on the host as the kernels read them. Any thread may call these functions.

namespace graft::cuda {

// A packed weight on the host: the bytes of one device allocation, and a WeightView whose pointers
// view_at() fills in once the device address is known.
class PackedWeight {
 public:
  // The sizes of the arrays that WeightView points at. The data comes first.
  struct Sizes {
    std::size_t data_bytes = 0;
    std::size_t num_scales = 0;
    std::size_t num_zeros = 0;
    std::size_t table_bytes = 0;
    std::size_t num_groups = 0;
    std::size_t num_order = 0;
  };

  // All bytes start as zeros.
  PackedWeight(const WeightView& shape, const Sizes& sizes);

  std::byte* data() { return bytes_.data(); }
  float* scales() { return at<float>(scales_); }
  std::uint8_t* zeros() { return at<std::uint8_t>(zeros_); }
  std::byte* table() { return at<std::byte>(table_); }
  std::int32_t* groups() { return at<std::int32_t>(groups_); }
  std::int32_t* order() { return at<std::int32_t>(order_); }
  // For an FP16 table, which is its 16 low bytes and then its 16 high bytes.
  void set_table_half(int code, float value);
  void mark_lossy() { is_lossy_ = true; }

  // Block types only: whether a scale was rounded, being too far below its row's largest.
  [[nodiscard]] bool is_lossy() const { return is_lossy_; }
  [[nodiscard]] const WeightView& shape() const { return shape_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] WeightView view_at(const std::byte* address) const;
  [[nodiscard]] Digest order_digest() const;

 private:
  template <class T>
  T* at(std::size_t offset) {
    return reinterpret_cast<T*>(bytes_.data() + offset);
  }

  WeightView shape_;
  std::vector<std::byte> bytes_;
  // Offsets in bytes_. 0 means that the array is absent.
  std::size_t scales_ = 0;
  std::size_t zeros_ = 0;
  std::size_t table_ = 0;
  std::size_t groups_ = 0;
  std::size_t order_ = 0;
  bool is_lossy_ = false;
};

// Packs into the plain layout, losslessly.
PackedWeight pack_plain(const CanonicalWeight& weight);

// Packs into the plain layout as kScaledF16, the form in which tensor cores read LoRA matrices.
PackedWeight pack_adapter(const CanonicalWeight& weight);

// Packs into the fragment layout. Returns nullopt if padding the quantization groups would add more
// than about 25% to the columns. The number of rows does not affect that decision.
std::optional<PackedWeight> pack_fragments(const CanonicalWeight& weight);

// What the packers share.

// For tensor cores, each row's scales are divided by a power of two. Otherwise they are as stored.
PackedWeight pack_blocks(const CanonicalWeight& weight, bool for_tensor_cores);

// These three require a weight that is neither dense nor in blocks.
Encoding encoding_of(const CanonicalWeight& weight);
const Codes& codes_of(const CanonicalWeight& weight);
const GroupScales& scales_of(const CanonicalWeight& weight);

// The power of two s for which largest / s is in [2^14, 2^15), clamped to [2^-126, 2^126].
float row_scale_for(double largest);

// Rounds rows to FP16, each divided by a scale of its own.
class RowRounder {
 public:
  explicit RowRounder(const CanonicalWeight& weight) : weight_(weight), values_(weight.cols) {}

  // Writes `cols` values, and returns the scale. Rows should come in order.
  float round(int row, std::uint16_t* out);

 private:
  const CanonicalWeight& weight_;
  std::vector<float> values_;
};

}  // namespace graft::cuda
