#include "base/file_bytes.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <system_error>

#include "base/mapping_guard.h"
#include "graft/errors.h"

namespace graft {

class FileBytes::OpenFile {
 public:
  // O_NONBLOCK keeps a named pipe from hanging the open.
  explicit OpenFile(const std::filesystem::path& path)
      : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail_with_errno();
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }

  [[nodiscard]] struct stat status() const {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0) fail_with_errno();
    if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
    return status;
  }

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(status().st_size); }

  // Returns how much of `out` was filled before the file ended.
  [[nodiscard]] std::size_t read(std::size_t offset, std::span<std::byte> out) const {
    std::size_t filled = 0;
    while (filled < out.size()) {
      const ssize_t count = pread(descriptor_, &out[filled], out.size() - filled,
                                  static_cast<off_t>(offset + filled));
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail_with_errno();
      if (count > 0) filled += static_cast<std::size_t>(count);
    }
    return filled;
  }

  [[noreturn]] void fail_with_errno() const { fail(std::generic_category().message(errno)); }

  [[noreturn]] void fail(std::string_view cause) const {
    throw CheckpointError(Fault::kMissingFile, path_.string(),
                          fmt::format("{}: cannot read the file: {}. Check the path and its "
                                      "permissions, or download it again.",
                                      path_.string(), cause));
  }

 private:
  std::filesystem::path path_;
  int descriptor_;
};

namespace {

constexpr std::string_view kCutShort = "it was cut short while in use";

void refuse_lfs_pointer(const FileBytes& file) {
  const std::string_view text(reinterpret_cast<const char*>(file.bytes().data()),
                              file.bytes().size());
  if (text.starts_with("version https://git-lfs")) {
    throw CheckpointError(
        Fault::kMissingFile, file.name(),
        fmt::format("{}: this is a Git LFS pointer, not the file itself. Run 'git lfs pull' in "
                    "that folder, or download it with 'hf download'.",
                    file.name()));
  }
}

}  // namespace

FileBytes::FileBytes(std::string name) : name_(std::move(name)) {}

std::shared_ptr<const FileBytes> FileBytes::map(const std::filesystem::path& path) {
  auto file = std::make_unique<OpenFile>(path);
  std::shared_ptr<FileBytes> contents(new FileBytes(path.string()));
  if (const std::size_t size = file->size(); size > 0) {
    void* mapped = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file->descriptor(), 0);
    if (mapped == MAP_FAILED) file->fail_with_errno();
    contents->bytes_ = {static_cast<const std::byte*>(mapped), size};
    contents->mapped_file_ = std::move(file);
    contents->guard_ = std::make_unique<MappingGuard>(contents->bytes_);
  }
  refuse_lfs_pointer(*contents);
  return contents;
}

std::shared_ptr<const FileBytes> FileBytes::read(const std::filesystem::path& path) {
  const OpenFile file(path);
  std::shared_ptr<FileBytes> contents(new FileBytes(path.string()));
  contents->copy_ = Buffer(file.size(), Buffer::Pages::kHuge);
  const std::span whole(contents->copy_.data(), contents->copy_.size());
  contents->bytes_ = whole.first(file.read(0, whole));
  refuse_lfs_pointer(*contents);
  return contents;
}

std::shared_ptr<const FileBytes> FileBytes::adopt(std::string name, std::vector<std::byte> bytes) {
  std::shared_ptr<FileBytes> contents(new FileBytes(std::move(name)));
  contents->adopted_ = std::move(bytes);
  contents->bytes_ = contents->adopted_;
  refuse_lfs_pointer(*contents);
  return contents;
}

FileBytes::~FileBytes() {
  guard_.reset();  // before the addresses can be given to something else
  if (is_mapped()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void FileBytes::release(std::span<const std::byte> range) const {
  if (!is_mapped() || range.empty()) return;
  const auto into_page = static_cast<std::size_t>((range.data() - bytes_.data()) % getpagesize());
  madvise(const_cast<std::byte*>(range.data()) - into_page, range.size() + into_page,
          MADV_DONTNEED);
}

void FileBytes::copy(std::span<const std::byte> range, std::byte* out) const {
  if (!is_mapped()) {
    std::ranges::copy(range, out);
  } else if (mapped_file_->read(range.data() - bytes_.data(), {out, range.size()}) < range.size()) {
    mapped_file_->fail(kCutShort);
  }
}

std::int64_t FileBytes::write_time_ns() const {
  if (!is_mapped()) return 0;
  if (guard_->was_cut()) mapped_file_->fail(kCutShort);
  const timespec time = mapped_file_->status().st_mtim;
  return time.tv_sec * std::int64_t{1'000'000'000} + time.tv_nsec;
}

}  // namespace graft
