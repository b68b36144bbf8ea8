#pragma once

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "support/engines.h"
#include "support/test_names.h"

// The cases of fixtures/pooling/expected.json, which make/make_pooling.py describes.

namespace graft::test {

inline const Json& pooling_fixture() {
  static const Config kFile = Config::read(fixture("pooling/expected.json"));
  return kFile.json();
}

// A folder of models/, changed as the case says.
class PoolingCase {
 public:
  explicit PoolingCase(const std::string& name)
      : entry_(find(name)), folder_("models/" + text("model")) {
    namespace fs = std::filesystem;
    if (entry_.contains("overlay")) {
      fs::copy(fixture("pooling/overlays/" + text("overlay")), folder_.path(),
               fs::copy_options::recursive);
    }
    if (entry_.contains("config")) folder_.patch_json("config.json", entry_["config"].dump());
    if (entry_.contains("head") || entry_.contains("is_bare")) rewrite_tensors();
  }

  [[nodiscard]] const TempFolder& folder() const { return folder_; }
  [[nodiscard]] std::vector<float> expected() const { return entry_["values"]; }
  // Empty if there is none.
  [[nodiscard]] std::filesystem::path adapter() const {
    return entry_.contains("adapter") ? fixture(text("adapter")) : "";
  }

  [[nodiscard]] EngineOptions options() const {
    const Json given = entry_.value("options", Json::object());
    const auto as_text = [&](const char* key) {
      return given.contains(key) ? given[key].dump() : "";
    };
    EngineOptions options = options_for(folder_.path());
    options.max_num_seqs = 8;
    options.runner = given.value("runner", "auto");
    options.convert = given.value("convert", "auto");
    options.pooler_config = as_text("pooler_config");
    options.hf_overrides = as_text("hf_overrides");
    return options;
  }

  [[nodiscard]] Request request() const {
    const std::map<std::string, Task> tasks = {{"embed", Task::kEmbed},
                                               {"classify", Task::kClassify},
                                               {"token_embed", Task::kTokenEmbed},
                                               {"token_classify", Task::kTokenClassify}};
    Request request{.prompt_token_ids = pooling_fixture()["prompt"],
                    .task = tasks.at(text("task")),
                    .pooling = {.num_skipped_tokens = entry_.value("skipped", 0)}};
    if (entry_.contains("dimensions")) request.pooling.dimensions = entry_["dimensions"].get<int>();
    return request;
  }

 private:
  static const Json& find(const std::string& name) {
    for (const Json& entry : pooling_fixture()["cases"]) {
      if (entry["name"] == name) return entry;
    }
    throw std::runtime_error("there is no case " + name);
  }

  [[nodiscard]] std::string text(const char* key) const { return entry_[key]; }

  // Joins the shards, as a bare model or a classifier would have saved them.
  void rewrite_tensors() const {
    std::vector<StoredTensor> tensors;
    std::vector<std::filesystem::path> old_files;
    for (const auto& file : std::filesystem::directory_iterator(folder_.path())) {
      if (!file.path().filename().string().starts_with("model")) continue;
      old_files.push_back(file);
      if (file.path().extension() != ".safetensors") continue;
      std::ranges::move(read_safetensors(FileBytes::read(file)), std::back_inserter(tensors));
    }
    for (const auto& file : old_files) std::filesystem::remove(file);
    std::erase_if(tensors, [](const StoredTensor& each) {
      return each.name.find("lm_head.") != std::string::npos;
    });
    if (entry_.contains("is_bare")) {
      for (StoredTensor& tensor : tensors) {
        for (const std::string_view prefix : {"model.", "transformer.", "backbone."}) {
          if (tensor.name.starts_with(prefix)) tensor.name.erase(0, prefix.size());
        }
      }
    } else {
      const auto head = FileBytes::read(fixture("pooling/heads/" + text("head") + ".safetensors"));
      std::ranges::move(read_safetensors(head), std::back_inserter(tensors));
    }
    folder_.write_tensors("model.safetensors", tensors);
  }

  const Json& entry_;
  TempFolder folder_;
};

inline Request pooling_request(Task task, int length, int variant = 0) {
  return {.prompt_token_ids = make_request(length, 1, variant).prompt_token_ids, .task = task};
}

}  // namespace graft::test
