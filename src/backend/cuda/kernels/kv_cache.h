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
// Stored values are always finite. If a token's key or value is not finite, the token is stored
// with a NaN key and a zero value. Rows that attend to the token then become NaN, while rows that
// mask it are unaffected, because they compute 0 * 0 and not 0 * NaN.
//
// A latent cache has only the key side, and a value is the first latent_dim channels of its key. So
// in a token that is not finite, only the channels after those are NaN.
struct CacheView {
  std::byte* data;
  CacheEncoding encoding;
  int num_heads;
  int head_dim;
  int latent_dim = 0;

  [[nodiscard]] constexpr int num_sides() const { return latent_dim > 0 ? 1 : 2; }
  [[nodiscard]] constexpr int value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }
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
    return static_cast<std::size_t>(num_sides()) * num_heads * page_bytes();
  }
  [[nodiscard]] constexpr std::byte* page(int block, int head, int side) const {
    return data + block * block_bytes() + (latent_dim > 0 ? head : 2 * head + side) * page_bytes();
  }
};

}  // namespace graft::cuda
