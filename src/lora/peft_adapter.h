#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/stored_tensor.h"
#include "lora/peft_config.h"
#include "modules/module_table.h"

namespace graft {

// The tensors that an adapter has for one module. Each keeps its name in the file.
struct ModuleChange {
  using Slot = std::optional<StoredTensor>;

  const Module* module = nullptr;
  std::string path;  // in the model that was trained; the module's name if the file has none for it

  // The weight gains scale * B A. For an embedding, A is [rank, tokens] and B is [width, rank].
  Slot lora_a;
  Slot lora_b;
  float scale = 0.0F;
  Slot lora_bias;
  Slot magnitude;  // DoRA's

  // These replace the module's own.
  Slot weight;
  Slot bias;
  // Whether PEFT trained `weight` as a copy. If not, loading it overwrites a tied module's too.
  bool is_copy = false;

  // Row i replaces that of token_ids[i].
  Slot token_rows;
  std::vector<int> token_ids;

  [[nodiscard]] bool is_embedding() const { return module->kind == Module::Kind::kEmbedding; }
  // A saved embedding or head may have another number of rows than the model's.
  [[nodiscard]] int rows() const {
    return weight ? static_cast<int>(weight->shape[0]) : module->rows;
  }
  [[nodiscard]] std::vector<const StoredTensor*> tensors() const;
};

// An adapter's files, checked against a model, with every variant of LoRA in its plain form.
struct PeftAdapter {
  PeftConfig config;
  std::shared_ptr<const FileBytes> file;
  std::vector<ModuleChange> changes;  // by module id
  // A classifier's `score` takes the place of the model's head.
  bool is_classifier = false;
  std::vector<std::string> warnings;

  [[nodiscard]] ModuleChange& change_of(Module::Kind embedding_or_head);
  [[nodiscard]] const ModuleChange& change_of(Module::Kind embedding_or_head) const;
};

// Throws CheckpointError.
PeftAdapter read_peft_adapter(const std::filesystem::path& folder, const ModuleTable& model);

}  // namespace graft
