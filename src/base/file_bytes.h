#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace graft {

// The read-only contents of a file. Opening one throws CheckpointError, also for a Git LFS pointer
// that stands in for the file.
class FileBytes {
 public:
  // Maps the file. It must not be rewritten in place while its bytes are in use.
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
  [[nodiscard]] bool is_mapped() const { return is_mapped_; }

  // Stops a mapped range from counting as this process's memory. It stays readable.
  void release(std::span<const std::byte> range) const;

 private:
  explicit FileBytes(std::string name) : name_(std::move(name)) {}

  std::string name_;
  std::vector<std::byte> copy_;
  std::span<const std::byte> bytes_;
  bool is_mapped_ = false;
};

}  // namespace graft
