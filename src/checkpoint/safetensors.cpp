#include "checkpoint/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "base/small_floats.h"
#include "base/text.h"
#include "checkpoint/json.h"
#include "checkpoint/torchao_parts.h"
#include "graft/errors.h"

namespace graft {
namespace {

// Not ordered_json, whose linear key lookup would make parsing 100,000 tensors quadratic.
using Header = nlohmann::json;

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr std::size_t kMaxNameBytes = 1024;
constexpr std::string_view kCorrupt = "The file is corrupt; download or save it again.";
constexpr std::string_view kTruncated = "The file is truncated; download or copy it again.";

[[noreturn]] void fail(const FileBytes& file, std::string_view cause, std::string_view remedy) {
  const Fault fault = remedy == kTruncated ? Fault::kTruncatedFile : Fault::kCorruptFile;
  throw CheckpointError(fault, file.name(), fmt::format("{}: {}. {}", file.name(), cause, remedy));
}

std::vector<std::int64_t> read_counts(const StoredTensor& tensor, const Header& entry,
                                      const char* key) {
  const auto list = entry.find(key);
  const auto is_count = [](const Header& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::uint64_t{std::numeric_limits<std::int64_t>::max()};
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    tensor.fail(fmt::format("has no valid '{}' in the header. {}", key, kCorrupt));
  }
  return list->get<std::vector<std::int64_t>>();
}

DType read_dtype(const StoredTensor& tensor, const Header& entry) {
  const auto name = entry.find("dtype");
  if (name == entry.end() || !name->is_string()) {
    tensor.fail(fmt::format("has no valid 'dtype' in the header. {}", kCorrupt));
  }
  if (const auto dtype = parse_dtype(name->get<std::string>())) return *dtype;
  tensor.fail(fmt::format("has type {}, which graft does not read. Use another copy of the model.",
                          printable(name->get<std::string>())));
}

// Fills in the type, shape and bytes of a tensor whose name and file are set.
void locate(StoredTensor& tensor, const Header& entry, std::span<const std::byte> data) {
  if (tensor.name.size() > kMaxNameBytes) {
    tensor.fail(fmt::format("has too long a name. {}", kCorrupt));
  }
  tensor.dtype = read_dtype(tensor, entry);
  tensor.shape = read_counts(tensor, entry, "shape");
  const auto offsets = read_counts(tensor, entry, "data_offsets");
  auto size_bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  bool overflows = false;
  for (const std::int64_t extent : tensor.shape) {
    overflows |= __builtin_mul_overflow(size_bytes, extent, &size_bytes);
  }
  if (overflows || offsets.size() != 2 || offsets[1] - offsets[0] != size_bytes) {
    tensor.fail(fmt::format("has data offsets {} that do not fit its shape {} and type {}. {}",
                            format_shape(offsets), format_shape(tensor.shape),
                            name_of(tensor.dtype), kCorrupt));
  }
  if (static_cast<std::size_t>(offsets[1]) > data.size()) {
    fail(*tensor.file,
         fmt::format("'{}' ends at byte {} of the data, but only {} bytes are there",
                     printable(tensor.name), offsets[1], data.size()),
         kTruncated);
  }
  tensor.bytes = data.subspan(offsets[0], size_bytes);
}

void require_exact_tiling(const FileBytes& file, std::vector<StoredTensor>& tensors,
                          std::span<const std::byte> data) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  const std::byte* end = data.data();
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.data() != end) {
      tensor.fail(fmt::format("does not start where the previous tensor ends. {}", kCorrupt));
    }
    end += tensor.bytes.size();
  }
  if (end != data.data() + data.size())
    fail(file, "there are bytes after the last tensor", kCorrupt);
}

// torchao flattens a tensor subclass into its parts, and describes it under the weight's name.
void name_torchao_parts(const Header& metadata, std::vector<StoredTensor>& tensors) {
  std::map<std::string, StoredTensor*, std::less<>> flattened;
  for (StoredTensor& tensor : tensors) {
    if (tensor.name.find("._") != std::string::npos) flattened[tensor.name] = &tensor;
  }
  if (flattened.empty() || !metadata.is_object()) return;
  for (const auto& item : metadata.items()) {
    if (!item.value().is_string()) continue;
    const Header entry = Header::parse(item.value().get<std::string>(), nullptr, false);
    const auto type = entry.find("_type");
    if (type == entry.end() || !type->is_string() || *type == "Tensor") continue;
    const TorchaoTensor whole{item.key(), type->get_ref<const std::string&>()};
    const std::string prefix = whole.flattened_prefix();
    for (auto part = flattened.lower_bound(prefix);
         part != flattened.end() && part->first.starts_with(prefix); part = flattened.erase(part)) {
      part->second->former_name = part->first;
      whole.name_part(part->first.substr(prefix.size()), *part->second);
    }
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const std::shared_ptr<const FileBytes>& file) {
  const auto bytes = file->bytes();
  if (bytes.size() < kLengthBytes) fail(*file, "too short for a safetensors file", kTruncated);
  const auto header_bytes = load_unaligned<std::uint64_t>(bytes.data());
  if (header_bytes > kMaxHeaderBytes) fail(*file, "this is not a safetensors file", kCorrupt);
  if (header_bytes > bytes.size() - kLengthBytes)
    fail(*file, "it ends inside its header", kTruncated);

  const auto* text = reinterpret_cast<const char*>(bytes.data()) + kLengthBytes;
  const Header header = Header::parse(text, text + header_bytes, nullptr, false);
  if (!header.is_object()) fail(*file, "the header is not a JSON object", kCorrupt);

  const auto data = bytes.subspan(kLengthBytes + header_bytes);
  std::vector<StoredTensor> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    StoredTensor& tensor = tensors.emplace_back();
    tensor.name = item.key();
    tensor.file = file;
    locate(tensor, item.value(), data);
  }
  require_exact_tiling(*file, tensors, data);
  if (const auto metadata = header.find("__metadata__"); metadata != header.end()) {
    name_torchao_parts(*metadata, tensors);
  }
  return tensors;
}

}  // namespace graft
