#include "base/digest.h"

#include <xxhash.h>

#include <array>
#include <random>

namespace graft {

Digest Digest::random() {
  std::random_device device;
  std::uniform_int_distribution<std::uint64_t> words;
  return {words(device), words(device)};
}

Digest Digest::with_bytes(std::span<const std::byte> bytes) const {
  const XXH128_hash_t part = XXH3_128bits_withSeed(bytes.data(), bytes.size(), low);
  const std::array<std::uint64_t, 4> link = {low, high, part.low64, part.high64};
  const XXH128_hash_t next = XXH3_128bits_withSeed(link.data(), sizeof link, high);
  return {next.low64, next.high64};
}

}  // namespace graft
