#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/ledger.h"
#include "checkpoint/side_configs.h"

namespace graft {

// Where a model is. The paths and `language_model_only` are the engine options of those names.
struct CheckpointSource {
  std::filesystem::path model;
  std::filesystem::path hf_config_path;
  std::filesystem::path mmproj;
  bool has_values = true;  // as in Ledger
  bool language_model_only = false;
  // Which to read where a folder has both Mistral's own files and Hugging Face's.
  bool wants_mistral_weights = false;
  bool wants_mistral_config = false;
};

// Sentences for the log, as in EngineInfo.
struct Remarks {
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// A model as transformers would see it, whichever container holds it.
struct Checkpoint {
  Config config;
  SideConfigs side_configs;
  // Maps the tensors, under Hugging Face's names and with its meaning. It is a separate step, so
  // that a model is refused for its config before its files are looked at.
  std::function<std::unique_ptr<Ledger>()> map_tensors;
  Remarks remarks;
};

// Chooses the container. It and map_tensors() throw CheckpointError, or OptionError for an option
// that does not suit the container.
Checkpoint open_checkpoint(const CheckpointSource& source);

}  // namespace graft
