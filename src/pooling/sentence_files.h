#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace graft {

// One entry of modules.json, after the Transformer.
struct SentenceModule {
  enum class Kind { kPooling, kDense, kNormalize, kLogitScore };

  Kind kind = Kind::kPooling;
  std::filesystem::path folder;
  Config config;
};

// What sentence-transformers saves beside a model or an adapter. A config is empty if its file is
// missing.
struct SentenceFiles {
  std::string list_name;  // the path of modules.json
  std::filesystem::path transformer_folder;
  Config settings;     // config_sentence_transformers.json
  Config transformer;  // sentence_bert_config.json
  // With none, the Transformer is a cross-encoder that ends in its own classification head.
  std::vector<SentenceModule> modules;
  std::optional<int> max_seq_length;

  [[nodiscard]] bool has(SentenceModule::Kind kind) const;
};

// Unset unless `folder` has a modules.json. Throws CheckpointError, also for a module or a setting
// that graft does not run.
std::optional<SentenceFiles> read_sentence_files(const std::filesystem::path& folder);

}  // namespace graft
