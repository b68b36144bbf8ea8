#include "checkpoint/fingerprint.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "base/digest.h"
#include "checkpoint/model_folder.h"

namespace graft {

std::string fingerprint_of(const Ledger& ledger) {
  constexpr std::size_t kSampleBytes = 4096;
  const auto is_in_other_file = [ending =
                                     std::string("/") + kSingleWeightFile](const auto* tensor) {
    return !tensor->file->name().ends_with(ending);
  };
  std::vector<const StoredTensor*> tensors = ledger.with_prefix("");
  if (!std::ranges::all_of(tensors, is_in_other_file)) std::erase_if(tensors, is_in_other_file);
  // Several tensors may be parts of one that is stored.
  std::ranges::sort(tensors, {}, [](const StoredTensor* tensor) {
    return std::tie(tensor->stored_name(), tensor->name);
  });
  Digest digest;
  for (const StoredTensor* tensor : tensors) {
    digest = digest.with_text(tensor->stored_name())
                 .with_value(tensor->dtype)
                 .with_bytes(std::as_bytes(std::span(tensor->shape)))
                 .with_bytes(tensor->bytes.first(std::min(kSampleBytes, tensor->bytes.size())));
    tensor->release();
  }
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

}  // namespace graft
