#include "pooling/sentence_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/file_bytes.h"
#include "base/text.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/module_names.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

struct ListedModule {
  std::string type;
  fs::path folder;

  // The package's layout has changed between versions, but not the names of its classes.
  [[nodiscard]] bool is(std::string_view class_name) const {
    return type.starts_with("sentence_transformers.") && leaf_of(type) == class_name;
  }
};

[[noreturn]] void fail_list(const fs::path& file, std::string_view problem,
                            Fault fault = Fault::kInvalidConfig) {
  throw CheckpointError(fault, file.string(), fmt::format("{}: {}", file.string(), problem));
}

std::vector<ListedModule> read_module_list(const fs::path& file) {
  const auto contents = FileBytes::read(file);
  const auto* text = reinterpret_cast<const char*>(contents->bytes().data());
  const auto list = nlohmann::json::parse(text, text + contents->bytes().size(), nullptr, false);
  const auto is_sound = [](const nlohmann::json& entry) {
    return entry.contains("type") && entry["type"].is_string() && entry.contains("path") &&
           entry["path"].is_string();
  };
  if (!list.is_array() || list.empty() || !std::all_of(list.begin(), list.end(), is_sound)) {
    fail_list(file,
              "is not a JSON list of modules, each with a 'type' and a 'path', in UTF-8. Download "
              "it again.");
  }
  std::vector<ListedModule> modules;
  for (const nlohmann::json& entry : list) {
    const fs::path path = entry["path"].get<std::string>();
    if (path.is_absolute() || std::count(path.begin(), path.end(), "..") > 0) {
      fail_list(file, fmt::format("the path '{}' leaves the model's folder. Correct it.",
                                  printable(path.string())));
    }
    modules.push_back({entry["type"].get<std::string>(),
                       path.empty() ? file.parent_path() : file.parent_path() / path});
  }
  return modules;
}

Config read_or_empty(const fs::path& file) {
  auto config = Config::read_if_present(file);
  return config ? *config : Config::parse("{}", file.string());
}

// Early versions named the file after the family.
Config read_transformer_config(const fs::path& folder) {
  for (const char* family : {"roberta", "distilbert", "camembert", "xlm-roberta"}) {
    std::error_code error;
    if (fs::exists(folder / "sentence_bert_config.json", error)) break;
    const auto file = folder / fmt::format("sentence_{}_config.json", family);
    if (fs::exists(file, error)) return Config::read(file);
  }
  return read_or_empty(folder / "sentence_bert_config.json");
}

void check_transformer(const Config& config) {
  const auto task = config.find<std::string>("transformer_task").value_or("feature-extraction");
  if (task != "feature-extraction" && task != "sequence-classification" &&
      task != "text-generation") {
    config.fail("transformer_task",
                fmt::format("is '{}', which graft does not run. Run this model with "
                            "sentence-transformers.",
                            printable(task)),
                Fault::kUnsupported);
  }
  for (const char* key : {"config_args", "config_kwargs"}) {
    if (config.is_blank(key)) continue;
    config.fail(key, "changes the model's config. Move its entries into config.json.",
                Fault::kUnsupported);
  }
  for (const char* key : {"query_length", "document_length", "query_expansion"}) {
    if (config.is_blank(key)) continue;
    config.fail(key,
                "treats queries and documents differently, which graft does not. Run this model "
                "with sentence-transformers.",
                Fault::kUnsupported);
  }
  const auto modalities = config.child("modality_config");
  const auto text = modalities ? modalities->child("text") : std::nullopt;
  if (!text) return;
  const auto output = text->find<std::string>("method_output_name").value_or("");
  if (output != (task == "feature-extraction" ? "last_hidden_state" : "logits")) {
    text->fail("method_output_name",
               fmt::format("is '{}', which graft does not compute. Run this model with "
                           "sentence-transformers.",
                           printable(output)),
               Fault::kUnsupported);
  }
}

// Newer versions keep it in the tokenizer's config, where 1e30 stands for no limit.
std::optional<int> read_max_seq_length(const Config& transformer, const fs::path& folder) {
  if (transformer.has("max_seq_length")) {
    return read_size(transformer, "max_seq_length", std::nullopt, kMaxPositions);
  }
  const double length =
      read_or_empty(folder / "tokenizer_config.json").find<double>("model_max_length").value_or(0);
  if (length < 1 || length > kMaxPositions) return std::nullopt;
  return static_cast<int>(length);
}

SentenceModule read_module(const ListedModule& listed, const fs::path& list) {
  using Kind = SentenceModule::Kind;
  const fs::path config = listed.folder / "config.json";
  if (listed.is("Pooling")) return {Kind::kPooling, listed.folder, Config::read(config)};
  if (listed.is("Dense")) return {Kind::kDense, listed.folder, Config::read(config)};
  if (listed.is("LogitScore")) return {Kind::kLogitScore, listed.folder, Config::read(config)};
  if (listed.is("Normalize")) return {Kind::kNormalize, listed.folder, read_or_empty(config)};
  fail_list(list,
            fmt::format("lists the module '{}', which graft does not run there. It runs a "
                        "Transformer, followed by Pooling, Dense and Normalize, or by LogitScore. "
                        "Run this model with sentence-transformers.",
                        printable(listed.type)),
            Fault::kUnsupported);
}

}  // namespace

bool SentenceFiles::has(SentenceModule::Kind kind) const {
  return std::ranges::count(modules, kind, &SentenceModule::kind) > 0;
}

std::optional<SentenceFiles> read_sentence_files(const fs::path& folder) {
  const fs::path list = folder / "modules.json";
  if (std::error_code error; !fs::exists(fs::symlink_status(list, error))) return std::nullopt;
  const std::vector<ListedModule> listed = read_module_list(list);
  if (!listed.front().is("Transformer")) {
    fail_list(list,
              fmt::format("begins with the module '{}', where graft runs only a Transformer. Run "
                          "this model with sentence-transformers.",
                          printable(listed.front().type)),
              Fault::kUnsupported);
  }
  SentenceFiles files{list.string(), listed.front().folder,
                      read_or_empty(folder / "config_sentence_transformers.json"),
                      read_transformer_config(listed.front().folder)};
  for (std::size_t i = 1; i < listed.size(); ++i) {
    if (!listed[i].is("Dropout")) files.modules.push_back(read_module(listed[i], list));
  }
  check_transformer(files.transformer);
  files.max_seq_length = read_max_seq_length(files.transformer, files.transformer_folder);
  return files;
}

}  // namespace graft
