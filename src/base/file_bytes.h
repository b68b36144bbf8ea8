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
  // Maps the file. Rewriting the file in place changes the mapped bytes, so check write_time_ns()
  // after reading them.
  static std::shared_ptr<const FileBytes> map(const std::filesystem::path& path);
  // Copies the file, so that nothing done to it later matters.
  static std::shared_ptr<const FileBytes> read(const std::filesystem::path& path);
  // Wraps `bytes` as if they were a file called `name`.
  static std::shared_ptr<const FileBytes> adopt(std::string name, std::vector<std::byte> bytes);

  FileBytes(const FileBytes&) = delete;
  FileBytes& operator=(const FileBytes&) = delete;
  ~FileBytes();

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] bool is_mapped() const { return mapped_file_ != nullptr; }

  // Drops a mapped range from this process's resident memory. The range stays readable.
  void release(std::span<const std::byte> range) const;
  // Copies a range without faulting in its pages, which the system would map up to 2 MiB at a time.
  // Throws CheckpointError if the file has been truncated.
  void copy(std::span<const std::byte> range, std::byte* out) const;
  // The current mtime of a mapped file, or 0 if the file is not mapped. Throws CheckpointError if a
  // read of the mapping has gone past the end of a truncated file.
  [[nodiscard]] std::int64_t write_time_ns() const;

 private:
  class OpenFile;

  explicit FileBytes(std::string name);

  std::string name_;
  Buffer copy_;  // not on the heap, which would keep the pages after they are freed
  std::vector<std::byte> adopted_;
  std::span<const std::byte> bytes_;
  std::unique_ptr<OpenFile> mapped_file_;
  std::unique_ptr<MappingGuard> guard_;
};

}  // namespace graft
