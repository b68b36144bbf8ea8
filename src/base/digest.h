#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace graft {

// A 128-bit hash of a sequence of byte strings. A chain that starts from random() cannot be
// predicted, and so cannot be made to collide, from outside the process.
struct Digest {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  static Digest random();

  [[nodiscard]] Digest with_bytes(std::span<const std::byte> bytes) const;
  [[nodiscard]] Digest with_text(std::string_view text) const {
    return with_bytes(std::as_bytes(std::span(text)));
  }
  template <class T>
  [[nodiscard]] Digest with_value(const T& value) const {
    return with_bytes(std::as_bytes(std::span(&value, 1)));
  }

  bool operator==(const Digest&) const = default;

  struct Hash {
    std::size_t operator()(const Digest& digest) const { return digest.low; }
  };
};

}  // namespace graft
