#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file_bytes.h"
#include "checkpoint/config.h"
#include "checkpoint/stored_tensor.h"

namespace graft {

// A value in a GGUF file's metadata. It views the file, and is decoded only on demand.
struct GgufValue {
  // The values are the file format's.
  enum class Type : std::uint8_t {
    kU8,
    kI8,
    kU16,
    kI16,
    kU32,
    kI32,
    kF32,
    kBool,
    kText,
    kArray,
    kU64,
    kI64,
    kF64,
  };

  Type type = Type::kU8;  // of the items, so never kArray
  bool is_array = false;
  std::size_t count = 1;
  std::span<const std::byte> bytes;

  // A single value counts as a list of one. Each is empty if the items are of the other kind. The
  // texts view the file, and need not be UTF-8.
  [[nodiscard]] std::vector<std::string_view> texts() const;
  [[nodiscard]] std::vector<double> numbers() const;
};

// One GGUF file, of version 2 or 3. Parsing takes time and memory that the file's size bounds, and
// reads only the header. Every failure is a CheckpointError, whose fault is kTruncatedFile if the
// file ends too soon.
class GgufFile {
 public:
  using Metadata = std::map<std::string, GgufValue, std::less<>>;

  // The file may end after its header, as long as tensors() is not called.
  explicit GgufFile(std::shared_ptr<const FileBytes> file);

  [[nodiscard]] const std::string& name() const { return file_->name(); }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  // Where the header ends, with its padding.
  [[nodiscard]] std::size_t data_offset() const { return data_offset_; }

  // The keys that begin with "<group>.", less that prefix, as a flat object whose errors give the
  // keys in full. An array of booleans becomes one of 0 and 1. A vocabulary is too long for it.
  [[nodiscard]] Config settings(std::string_view group) const;

  // In the order of their data, with torch's order of axes, which is the reverse of GGUF's. Fails
  // on a type that graft does not read, and unless the tensors lie within the file, aligned and
  // apart.
  [[nodiscard]] std::vector<StoredTensor> tensors() const;

 private:
  struct Entry {
    std::string name;
    std::vector<std::uint64_t> extents;
    std::uint32_t type = 0;
    std::uint64_t offset = 0;
  };

  [[nodiscard]] StoredTensor locate(const Entry& entry) const;

  std::shared_ptr<const FileBytes> file_;
  Metadata metadata_;
  std::vector<Entry> entries_;
  std::size_t alignment_ = 32;
  std::size_t data_offset_ = 0;
};

}  // namespace graft
