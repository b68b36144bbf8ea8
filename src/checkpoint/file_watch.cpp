#include "checkpoint/file_watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace graft {
namespace {

// Reads with copy(), which throws on a truncated file and faults in no pages.
Digest sample_of(const FileBytes& file, const std::vector<const StoredTensor*>& tensors) {
  std::array<std::byte, 1024> copy{};
  Digest digest;
  const auto add = [&](std::span<const std::byte> range) {
    file.copy(range, copy.data());
    digest = digest.with_bytes(std::span(copy).first(range.size()));
  };
  add(file.bytes().last(1));
  for (const StoredTensor* tensor : tensors) {
    add(tensor->bytes.first(std::min(copy.size(), tensor->bytes.size())));
  }
  return digest;
}

}  // namespace

FileWatch::FileWatch(const Ledger& ledger) {
  for (const StoredTensor* tensor : ledger.with_prefix("")) {
    if (tensor->file->is_mapped()) files_[tensor->file.get()].tensors.push_back(tensor);
  }
  for (auto& [file, watched] : files_) {
    watched.write_time_ns = file->write_time_ns();
    watched.sample = sample_of(*file, watched.tensors);
  }
}

void FileWatch::require_unchanged() const {
  const std::lock_guard lock(mutex_);
  for (auto& [file, watched] : files_) {
    const std::int64_t write_time_ns = file->write_time_ns();
    if (write_time_ns == watched.write_time_ns) continue;
    if (sample_of(*file, watched.tensors) != watched.sample) {
      throw CheckpointError(fmt::format(
          "{}: it was rewritten after the model was loaded. Load the model again, and replace a "
          "checkpoint that is in use only by renaming.",
          file->name()));
    }
    watched.write_time_ns = write_time_ns;
  }
}

}  // namespace graft
