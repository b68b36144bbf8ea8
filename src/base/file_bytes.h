#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/buffer.h"

namespace graft {

class MappingGuard;

// The read-only contents of a file. Opening one throws CheckpointError, also for a Git LFS pointer
// that stands in for the file.
class FileBytes {
 public:
  // Maps the file. If it is rewritten in place its bytes change, so call write_time_ns() after
  // reading them.
  static std::shared_ptr<const FileBytes> map(const std::filesystem::path& path);
  // Copies the file, so that nothing done to it later matters.
  static std::shared_ptr<const FileBytes> read(const std::filesystem::path& path);
  // Stands `bytes` in for a file called `name`.
  static std::shared_ptr<const FileBytes> adopt(std::string name, std::vector<std::byte> bytes);

  FileBytes(const FileBytes&) = delete;
  FileBytes& operator=(const FileBytes&) = delete;
  ~FileBytes();

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] bool is_mapped() const { return mapped_file_ != nullptr; }

  // Stops a mapped range from counting as this process's memory. It stays readable.
  void release(std::span<const std::byte> range) const;
  // Copies a range without mapping its pages, which the system does up to 2 MiB at a time. Throws
  // CheckpointError if the file has been cut short.
  void copy(std::span<const std::byte> range, std::byte* out) const;
  // When a mapped file was last written, as of now; 0 for any other. Throws CheckpointError if
  // bytes have been read that the file no longer had.
  [[nodiscard]] std::int64_t write_time_ns() const;

 private:
  class OpenFile;

  explicit FileBytes(std::string name);

  std::string name_;
  Buffer copy_;  // the heap would keep its pages after it is gone
  std::vector<std::byte> adopted_;
  std::span<const std::byte> bytes_;
  std::unique_ptr<OpenFile> mapped_file_;
  std::unique_ptr<MappingGuard> guard_;
};

}  // namespace graft
