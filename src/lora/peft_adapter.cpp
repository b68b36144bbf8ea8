#include "lora/peft_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "graft/errors.h"
#include "lora/assign_tensors.h"
#include "lora/check_change.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<const FileBytes> read_weight_file(const fs::path& folder) {
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"}) {
    // A dangling link is a broken download, not an absent file.
    std::error_code error;
    if (fs::exists(fs::symlink_status(folder / name, error))) return FileBytes::read(folder / name);
  }
  throw CheckpointError(fmt::format(
      "{}: there is no adapter_model.safetensors or adapter_model.bin. Give the folder that PEFT's "
      "save_pretrained wrote.",
      folder.string()));
}

// Tied modules are one tensor to PEFT, so what it loads into one shows in the other.
void share_weight(const ModuleChange& from, ModuleChange& to, const PeftConfig& config) {
  if (to.weight || (from.is_copy && !config.is_set("ensure_weight_tying"))) return;
  to.weight = from.weight;
}

// A tied head gets the embedding's trained tokens, unless it has tokens or a copy of its own.
void share_tokens(const ModuleChange& embedding, ModuleChange& head) {
  if (!embedding.token_rows || head.is_copy) return;
  if (!head.token_rows) head.token_rows = embedding.token_rows;
  if (head.token_ids.empty()) head.token_ids = embedding.token_ids;
}

// A config can tie a head that is stored too. Like transformers, believe it only if the two are one
// matrix, though here perhaps quantized.
bool is_tied(const Module& head, const Module& embedding, const ModuleTable& model) {
  if (head.tied_to != nullptr || !head.is_tied_in_config) return head.tied_to != nullptr;
  constexpr int kSampleRows = 64;
  const CanonicalWeight outputs = model.read(head).weight;
  const CanonicalWeight inputs = model.read(embedding).weight;
  std::vector<float> a(head.cols);
  std::vector<float> b(head.cols);
  double difference = 0;
  double size = 0;
  for (int row = 0; row < head.rows; row += ceil_div(head.rows, kSampleRows)) {
    dequantize_row(outputs, row, a);
    dequantize_row(inputs, row, b);
    for (int col = 0; col < head.cols; ++col) {
      difference += std::pow(a[col] - b[col], 2);
      size += std::pow(b[col], 2);
    }
  }
  model.release(head);
  model.release(embedding);
  const double rounding = outputs.is_dense() && inputs.is_dense() ? 0.01 : 0.25;
  return difference <= rounding * rounding * size;
}

void tie_head(PeftAdapter& adapter, const ModuleTable& model) {
  ModuleChange& embedding = adapter.change_of(Module::Kind::kEmbedding);
  ModuleChange& head = adapter.change_of(Module::Kind::kHead);
  if (adapter.is_classifier || !(embedding.weight || head.weight || embedding.token_rows)) return;
  if (!is_tied(*head.module, *embedding.module, model)) return;
  share_weight(embedding, head, adapter.config);
  share_weight(head, embedding, adapter.config);
  share_tokens(embedding, head);
}

void check_vocabulary(const PeftAdapter& adapter) {
  const ModuleChange& embedding = adapter.change_of(Module::Kind::kEmbedding);
  const ModuleChange& head = adapter.change_of(Module::Kind::kHead);
  if (adapter.is_classifier || embedding.rows() == head.rows()) return;
  (embedding.rows() != embedding.module->rows ? embedding : head)
      .weight.value()
      .fail(fmt::format("leaves the embedding with {} tokens and the head with {}. After resizing "
                        "a vocabulary, save both: "
                        "list them in modules_to_save.",
                        embedding.rows(), head.rows()));
}

void check_task(PeftAdapter& adapter) {
  const Config& fields = adapter.config.fields();
  if (adapter.is_classifier && !adapter.config.invocation_tokens().empty()) {
    fields.fail("alora_invocation_tokens",
                "is set for a classifier, where PEFT never switches the adapter on. Train it as "
                "plain LoRA.");
  }
  if (!adapter.is_classifier && adapter.config.text_of("task_type") == "SEQ_CLS") {
    adapter.warnings.push_back(
        fmt::format("{} is SEQ_CLS, but the adapter has no 'score' head, so it generates.",
                    fields.where("task_type")));
  }
}

void warn_of_missing_copies(PeftAdapter& adapter) {
  for (const ModuleChange& change : adapter.changes) {
    if (change.weight || !adapter.config.copies(change.path)) continue;
    adapter.warnings.push_back(fmt::format(
        "{} covers '{}', but the file has no weight for it, so the model's own is used.",
        adapter.config.fields().where("modules_to_save"), change.module->name));
    return;
  }
}

}  // namespace

std::vector<const StoredTensor*> ModuleChange::tensors() const {
  std::vector<const StoredTensor*> all;
  for (const Slot* slot : {&lora_a, &lora_b, &lora_bias, &magnitude, &weight, &bias, &token_rows}) {
    if (*slot) all.push_back(&**slot);
  }
  return all;
}

const ModuleChange& PeftAdapter::change_of(Module::Kind embedding_or_head) const {
  return *std::ranges::find(changes, embedding_or_head,
                            [](const ModuleChange& change) { return change.module->kind; });
}

ModuleChange& PeftAdapter::change_of(Module::Kind embedding_or_head) {
  return changes[std::as_const(*this).change_of(embedding_or_head).module->id];
}

PeftAdapter read_peft_adapter(const fs::path& folder, const ModuleTable& model) {
  PeftAdapter adapter{PeftConfig(Config::read(folder / "adapter_config.json")),
                      read_weight_file(folder)};
  adapter.warnings = adapter.config.warnings();
  const bool is_pickled = !adapter.file->name().ends_with(".safetensors");
  assign_tensors(is_pickled ? read_torch_file(adapter.file) : read_safetensors(adapter.file), model,
                 adapter);
  if (std::ranges::all_of(adapter.changes,
                          [](const ModuleChange& change) { return change.tensors().empty(); })) {
    throw CheckpointError(
        fmt::format("{}: holds no tensors. Save the adapter again.", adapter.file->name()));
  }
  for (ModuleChange& change : adapter.changes) {
    change.token_ids = adapter.config.trained_tokens(change.path, change.is_embedding())
                           .value_or(std::vector<int>());
  }
  tie_head(adapter, model);
  for (ModuleChange& change : adapter.changes)
    check_change(change, adapter.config, adapter.is_classifier);
  check_vocabulary(adapter);
  check_task(adapter);
  warn_of_missing_copies(adapter);
  return adapter;
}

}  // namespace graft
