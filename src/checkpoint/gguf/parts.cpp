#include "checkpoint/gguf/parts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/model_folder.h"

namespace graft {
namespace gguf {
namespace {

constexpr std::string_view kPartEnding = "-00001-of-00003.gguf";

std::string ending_of_part(int index, int count) {
  return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count);
}

// The name of the first part, if `name` is that of a part.
std::string first_part_of(std::string name) {
  if (name.size() < kPartEnding.size()) return name;
  const std::size_t start = name.size() - kPartEnding.size();
  const auto matches = [](char c, char pattern) {
    return pattern >= '0' && pattern <= '9' ? c >= '0' && c <= '9' : c == pattern;
  };
  if (std::ranges::equal(name.substr(start), kPartEnding, matches))
    name.replace(start + 1, 5, "00001");
  return name;
}

// A file that cannot be read may be one.
bool may_be_model(const std::filesystem::path& path) {
  try {
    const Config general = GgufFile(FileBytes::map(path)).settings("general");
    return general.find<std::string>("type").value_or("model") == "model" &&
           general.find<std::string>("architecture") != "clip";
  } catch (const CheckpointError&) {
    return true;
  }
}

}  // namespace
}  // namespace gguf

std::optional<std::filesystem::path> find_gguf_model(const std::filesystem::path& path) {
  if (std::error_code error; !std::filesystem::is_directory(path, error)) {
    const bool is_file = path.extension() == ".gguf" || std::filesystem::exists(path, error);
    return is_file ? std::optional(path) : std::nullopt;
  }
  std::set<std::string> names;
  for (const std::string& name : list_weight_files(path)) {
    if (!name.ends_with(".gguf")) return std::nullopt;
    names.insert(gguf::first_part_of(name));
  }
  if (names.empty()) return std::nullopt;
  const std::string any = *names.begin();
  if (names.size() > 1) {
    std::erase_if(names, [&](const std::string& name) { return !gguf::may_be_model(path / name); });
  }
  if (names.size() <= 1) return path / (names.empty() ? any : *names.begin());
  throw CheckpointError(
      fmt::format("{}: it holds {} GGUF models ({}). Give the path of one of them.", path.string(),
                  names.size(), printable(fmt::format("{}", fmt::join(names, ", ")))));
}

std::vector<GgufFile> open_gguf_parts(const std::filesystem::path& path) {
  GgufFile given(FileBytes::map(path));
  const Config split = given.settings("split");
  // Merging the parts leaves a count of 0.
  if (split.find<int>("count").value_or(0) <= 1) return {std::move(given)};
  const int count = read_size(split, "count", {}, kMaxCount);
  const int own_index = std::clamp(split.require<int>("no"), 0, count - 1);
  const std::string own_ending = gguf::ending_of_part(own_index, count);
  const std::string name = path.string();
  if (!name.ends_with(own_ending)) {
    throw CheckpointError(
        Fault::kMissingFile, name,
        fmt::format("{}: this is part {} of {}, but its name does not end in '{}', so the others "
                    "cannot be found. Restore the names of the parts.",
                    name, own_index + 1, count, own_ending));
  }
  std::vector<GgufFile> parts;
  for (int index = 0; index < count; ++index) {
    const std::string other =
        name.substr(0, name.size() - own_ending.size()) + gguf::ending_of_part(index, count);
    if (std::error_code error; !std::filesystem::exists(other, error)) {
      throw CheckpointError(
          Fault::kMissingFile, other,
          fmt::format("{}: part {} of {} is missing. Download every part into one folder.", other,
                      index + 1, count));
    }
    const Config own = parts.emplace_back(FileBytes::map(other)).settings("split");
    for (const auto& [key, value] : {std::pair("no", index), std::pair("count", count)}) {
      if (own.require<int>(key) == value) continue;
      own.fail(key, "contradicts the file's name. Download the parts again.", Fault::kCorruptFile);
    }
  }
  return parts;
}

std::vector<StoredTensor> tensors_of(const std::vector<GgufFile>& parts) {
  std::vector<StoredTensor> tensors;
  for (const GgufFile& part : parts) std::ranges::move(part.tensors(), std::back_inserter(tensors));
  for (const GgufFile& part : parts) {
    const Config split = part.settings("split");
    const auto count = split.find<int>("tensors.count");
    if (parts.size() == 1 || !count || *count == std::ssize(tensors)) continue;
    split.fail("tensors.count",
               fmt::format("is {}, but the parts hold {} tensors. Download all the parts of one "
                           "model.",
                           *count, tensors.size()),
               Fault::kCorruptFile);
  }
  return tensors;
}

}  // namespace graft
