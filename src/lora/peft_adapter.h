#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/stored_tensor.h"
#include "lora/peft_config.h"
#include "modules/module_table.h"
#include "pooling/sentence_files.h"

namespace graft {

// The tensors that an adapter has for one module. Each keeps its name in the file.
struct ModuleChange {
  using Slot = std::optional<StoredTensor>;

  const Module* module = nullptr;
  // The name that the config's patterns are matched against: the module's name in the model that
  // was trained, or the name of the targeted parameter. Defaults to the served module's name.
  std::string path;

  // W += scale * B A. For an embedding, A is [rank, tokens] and B is [width, rank].
  Slot lora_a;
  Slot lora_b;
  float scale = 0.0F;
  Slot lora_bias;
  Slot magnitude;  // DoRA's

  // These replace the module's own.
  Slot weight;
  Slot bias;
  // Whether PEFT trained `weight` as a separate copy (modules_to_save). If not, PEFT loads it in
  // place, which also overwrites the weight of a tied module.
  bool is_copy = false;

  // Row i replaces the row of token_ids[i].
  Slot token_rows;
  std::vector<int> token_ids;

  [[nodiscard]] bool is_embedding() const { return module->kind == Module::Kind::kEmbedding; }
  // A saved embedding or head may have another number of rows than the model's.
  [[nodiscard]] int rows() const {
    return weight ? static_cast<int>(weight->shape[0]) : module->rows;
  }
  [[nodiscard]] std::vector<const StoredTensor*> tensors() const;
};

// A file tensor that holds one ModuleChange slot (A, B, the weight or the bias) for all of a
// layer's experts.
struct FusedTensor {
  // In elements: from one expert to the next, and along the rows and columns of an expert's slice.
  struct Strides {
    std::size_t expert = 0;
    std::size_t row = 0;
    std::size_t col = 0;
  };

  StoredTensor stored;
  const ExpertLayer* layer = nullptr;
  bool is_gate_up = false;  // if not, it is for down
  ModuleChange::Slot ModuleChange::*slot = nullptr;
  Strides strides;
  int rank = 1;                    // of a LoRA; a bias counts as one column
  std::optional<int> only_expert;  // set if it holds just this expert's gate and up
};

// An adapter's files, checked against a model, with every variant of LoRA in its plain form.
struct PeftAdapter {
  PeftConfig config;
  std::shared_ptr<const FileBytes> file;
  // By module id. Has each module that the adapter has tensors for, and always the token embedding
  // and the head.
  std::map<int, ModuleChange> changes;
  // The fused expert tensors, which `changes` holds as per-expert slices.
  std::vector<FusedTensor> fused;
  // Tensors that `changes` holds reshaped, or omits because their modules are not served.
  std::vector<StoredTensor> as_stored;
  bool is_classifier = false;  // it has the weight of a classification head's last layer
  std::vector<std::string> warnings;
  std::optional<Config> model_config;  // a config.json in a classifier's folder
  std::optional<SentenceFiles> sentence_files;

  // Adds an empty change if there is none.
  ModuleChange& change_of(const Module& module);
};

// All of these throw CheckpointError. `expert_layout` is as in split_fused_loras(). `folder`
// may also be a GGUF file, or hold one.
PeftAdapter read_peft_adapter(const std::filesystem::path& folder, const ModuleTable& model,
                              std::string_view expert_layout = {});
[[noreturn]] void refuse_conflict(const StoredTensor& one, const StoredTensor& other);
// Fails if only one of A and B is present.
void require_both_halves(const ModuleChange::Slot& lora_a, const ModuleChange::Slot& lora_b);

// AdapterInfo::version. Call it before rebasing.
std::string version_of(const PeftAdapter& adapter);

// Whether the adapter has LoRAs, and in each of them A or B is all zeros.
bool is_untrained(const PeftAdapter& adapter);

}  // namespace graft
