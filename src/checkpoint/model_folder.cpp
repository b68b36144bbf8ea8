#include "checkpoint/model_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "checkpoint/config.h"
#include "checkpoint/module_names.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

// The file of each tensor.
using WeightMap = std::map<std::string, std::string>;

WeightMap read_weight_map(const Config& index) {
  const auto listed = index.child("weight_map");
  if (!listed) index.fail("weight_map", "is missing. Download the file again.");
  WeightMap map;
  for (const auto& item : listed->json().items()) {
    const Json& shard = item.value();
    if (!shard.is_string() || fs::path(shard.get<std::string>()).has_parent_path()) {
      index.fail("weight_map", "must map tensors to files in the same folder. Download it again.");
    }
    map[item.key()] = shard.get<std::string>();
  }
  return map;
}

// Empty if `single` has no index, or is there itself and takes precedence over it.
WeightMap find_weight_map(const fs::path& folder, const std::string& single) {
  std::error_code error;
  const bool has_single_file = fs::exists(folder / single, error);
  try {
    const auto index = Config::read_if_present(folder / (single + ".index.json"));
    WeightMap map = index ? read_weight_map(*index) : WeightMap();
    const auto is_single = [&](const auto& entry) { return entry.second == single; };
    if (!has_single_file || std::ranges::any_of(map, is_single)) return map;
  } catch (const CheckpointError&) {
    if (!has_single_file) throw;
  }
  return {};
}

struct WeightFiles {
  std::set<std::string> names;
  WeightMap map;
};

// The file `single`, or its shards. No names if the folder has neither.
WeightFiles find_whole_or_shards(const fs::path& folder, const std::string& single) {
  WeightFiles files{.map = find_weight_map(folder, single)};
  for (const auto& [tensor, file] : files.map) files.names.insert(file);
  if (std::error_code error; files.names.empty() && fs::exists(folder / single, error)) {
    files.names = {single};
  }
  return files;
}

// No names if the folder has none of Mistral's files, whose shards need no index.
WeightFiles find_consolidated(const fs::path& folder) {
  WeightFiles files = find_whole_or_shards(folder, "consolidated.safetensors");
  if (!files.names.empty()) return files;
  for (const std::string& name : list_weight_files(folder)) {
    if (name.starts_with("consolidated") && name.ends_with(".safetensors"))
      files.names.insert(name);
  }
  return files;
}

WeightFiles find_files_to_read(const fs::path& folder) {
  WeightFiles files = find_whole_or_shards(folder, kSingleWeightFile);
  if (files.names.empty()) files = find_consolidated(folder);
  if (!files.names.empty()) return files;
  std::string other_format;
  for (const std::string& name : list_weight_files(folder)) {
    if (name.starts_with("adapter_model.")) continue;
    if (name.ends_with(".safetensors")) {
      files.names.insert(name);
    } else {
      other_format = fmt::format(", and graft does not read {} alone", printable(name));
    }
  }
  if (files.names.empty()) files = find_whole_or_shards(folder, "pytorch_model.bin");
  if (!files.names.empty()) return files;
  throw CheckpointError(
      Fault::kMissingFile, folder.string(),
      fmt::format("{}: there is no model.safetensors, other safetensors file or "
                  "pytorch_model.bin{}. Download the weights, or save them with transformers' "
                  "save_pretrained.",
                  folder.string(), other_format));
}

// Where two files hold the same tensor, keeps the copy in the file that the index names.
void drop_superseded(std::vector<StoredTensor>& tensors, const WeightMap& map) {
  const auto is_in_place = [&](const StoredTensor& tensor) {
    const auto found = map.find(tensor.name);
    return found != map.end() && tensor.file->name().ends_with("/" + found->second);
  };
  std::set<std::string> in_place;
  for (const StoredTensor& tensor : tensors) {
    if (is_in_place(tensor)) in_place.insert(tensor.name);
  }
  std::erase_if(tensors, [&](const StoredTensor& tensor) {
    return in_place.contains(tensor.name) && !is_in_place(tensor);
  });
}

}  // namespace

std::vector<StoredTensor> map_model_tensors(const fs::path& folder, bool only_consolidated) {
  const WeightFiles files =
      only_consolidated ? find_consolidated(folder) : find_files_to_read(folder);
  if (files.names.empty()) {
    throw CheckpointError(
        Fault::kMissingFile, folder.string(),
        fmt::format("{}: there is no consolidated.safetensors, which --load-format mistral asks "
                    "for. Download it, or leave the flag out.",
                    folder.string()));
  }
  std::vector<StoredTensor> tensors;
  for (const std::string& file : files.names) {
    const auto read = file.ends_with(".bin") ? read_torch_file : read_safetensors;
    std::ranges::move(read(FileBytes::map(folder / file)), std::back_inserter(tensors));
  }
  drop_superseded(tensors, files.map);
  for (StoredTensor& tensor : tensors) {
    std::string name = plain_name(tensor.name);
    if (name != tensor.name) tensor.former_name = std::exchange(tensor.name, std::move(name));
  }
  return tensors;
}

std::vector<std::string> list_weight_files(const fs::path& folder) {
  constexpr std::array kEndings = {".safetensors", ".bin", ".pt", ".pth", ".gguf"};
  constexpr std::array kTrainersOwn = {".",         "optimizer", "rng_state",
                                       "scheduler", "scaler",    "training_args"};
  std::vector<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (std::ranges::any_of(kEndings, [&](const char* end) { return name.ends_with(end); }) &&
        std::ranges::none_of(kTrainersOwn,
                             [&](const char* own) { return name.starts_with(own); })) {
      names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> list_unread_files(const fs::path& folder, const Ledger& ledger) {
  std::set<std::string> read;
  for (const StoredTensor* tensor : ledger.with_prefix("")) read.insert(tensor->file->name());
  std::vector<std::string> names = list_weight_files(folder);
  std::erase_if(names, [&](const std::string& name) { return read.contains(folder / name); });
  return names;
}

}  // namespace graft
