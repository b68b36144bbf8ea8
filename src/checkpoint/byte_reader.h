#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "base/small_floats.h"
#include "graft/errors.h"

namespace graft {

// Reads little-endian values from part of a file, and throws CheckpointError where that part ends.
class ByteReader {
 public:
  ByteReader(std::span<const std::byte> bytes, std::string_view file_name)
      : rest_(bytes), file_name_(file_name) {}

  [[nodiscard]] std::size_t remaining() const { return rest_.size(); }

  std::span<const std::byte> take(std::uint64_t size_bytes) {
    if (size_bytes > rest_.size()) fail("a record runs past the end of its data");
    const auto taken = rest_.first(size_bytes);
    rest_ = rest_.subspan(size_bytes);
    return taken;
  }

  ByteReader& skip(std::uint64_t size_bytes) {
    take(size_bytes);
    return *this;
  }

  template <class T>
  T read() {
    return load_unaligned<T>(take(sizeof(T)).data());
  }

  std::string_view read_text(std::uint64_t size_bytes) {
    const auto bytes = take(size_bytes);
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw CheckpointError(fmt::format(
        "{}: {}. The file is truncated or corrupt; download or save it again.", file_name_, cause));
  }

 private:
  std::span<const std::byte> rest_;
  std::string_view file_name_;
};

}  // namespace graft
