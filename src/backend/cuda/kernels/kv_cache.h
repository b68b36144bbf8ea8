#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::cuda {

inline constexpr int kPageTokens = 16;

enum class CacheEncoding : std::int32_t { kF32, kF16, kE4M3, kE5M2, kInt8 };

enum CacheSide : std::int32_t { kKeySide, kValueSide };

// A cache is an array of pages, [block, head, side]. A page is [kPageTokens, head_dim]. In the
// 8-bit encodings, a float32 scale for each of its tokens follows.
//
// What has been stored on the side of the values is always finite. If a token's key or value is
// not, the token gets a NaN key and a zero value. It then spoils the rows that see it, and no row
// that only multiplies it by a weight of zero.
struct CacheView {
  std::byte* data;
  CacheEncoding encoding;
  int num_heads;
  int head_dim;

  [[nodiscard]] constexpr bool has_codes() const { return encoding > CacheEncoding::kF16; }
  [[nodiscard]] constexpr int row_bytes() const {
    return head_dim * (has_codes() ? 1 : encoding == CacheEncoding::kF16 ? 2 : 4);
  }
  [[nodiscard]] constexpr int scale_offset(int token) const {
    return kPageTokens * row_bytes() + token * 4;
  }
  [[nodiscard]] constexpr int page_bytes() const {
    return scale_offset(has_codes() ? kPageTokens : 0);
  }
  [[nodiscard]] constexpr std::size_t block_bytes() const {
    return std::size_t{2} * num_heads * page_bytes();
  }
  [[nodiscard]] constexpr std::byte* page(int block, int head, int side) const {
    return data + block * block_bytes() + (2 * head + side) * page_bytes();
  }
};

}  // namespace graft::cuda
