#include "checkpoint/fingerprint.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/digest.h"
#include "checkpoint/model_folder.h"

namespace graft {

std::string fingerprint_of(const Ledger& ledger) {
  constexpr std::size_t kSampleBytes = 4096;
  const auto stored_name = [](const StoredTensor* tensor) -> const std::string& {
    return tensor->former_name.empty() ? tensor->name : tensor->former_name;
  };
  const auto is_in_other_file = [ending =
                                     std::string("/") + kSingleWeightFile](const auto* tensor) {
    return !tensor->file->name().ends_with(ending);
  };
  std::vector<const StoredTensor*> tensors = ledger.with_prefix("");
  if (!std::ranges::all_of(tensors, is_in_other_file)) std::erase_if(tensors, is_in_other_file);
  std::ranges::sort(tensors, {}, stored_name);
  Digest digest;
  for (const StoredTensor* tensor : tensors) {
    digest = digest.with_text(stored_name(tensor))
                 .with_value(tensor->dtype)
                 .with_bytes(std::as_bytes(std::span(tensor->shape)))
                 .with_bytes(tensor->bytes.first(std::min(kSampleBytes, tensor->bytes.size())));
    tensor->release();
  }
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

}  // namespace graft
