#include "lora/peft_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "graft/errors.h"
#include "lora/adapter_pooling.h"
#include "lora/assign_tensors.h"
#include "lora/check_change.h"
#include "lora/gguf_adapter.h"
#include "lora/module_roles.h"
#include "pooling/plan.h"
#include "quant/compare.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<const FileBytes> read_weight_file(const fs::path& folder) {
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"}) {
    // A dangling link is a broken download, not an absent file.
    std::error_code error;
    if (fs::exists(fs::symlink_status(folder / name, error))) return FileBytes::read(folder / name);
  }
  throw CheckpointError(Fault::kMissingFile, folder.string(),
                        fmt::format("{}: there is no adapter_model.safetensors or "
                                    "adapter_model.bin. Give the folder that PEFT's "
                                    "save_pretrained wrote.",
                                    folder.string()));
}

void check_other_files(const fs::path& folder, PeftAdapter& adapter) {
  // ms-swift, LLaVA and older versions of vLLM keep a part of the fine-tune in these.
  constexpr std::array<std::string_view, 4> kTrained = {
      "vit.safetensors", "non_lora_trainables.bin", "mm_projector.bin",
      "new_embeddings.safetensors"};
  for (const std::string& name : list_weight_files(folder)) {
    if (name.starts_with("adapter_model.")) continue;
    const std::string path = printable((folder / name).string());
    if (std::ranges::count(kTrained, name) > 0) {
      throw CheckpointError(
          Fault::kUnsupported, name,
          fmt::format("{}: holds weights that were trained with the adapter, and graft does not "
                      "read it. Save them in modules_to_save, or merge them into the model and "
                      "remove the file.",
                      path));
    }
    adapter.warnings.push_back(fmt::format("{} is not read, and so has no effect.", path));
  }
}

PeftAdapter assign_folder(const fs::path& folder, const ModuleTable& model,
                          std::string_view expert_layout) {
  PeftAdapter adapter{PeftConfig(Config::read(folder / "adapter_config.json")),
                      read_weight_file(folder)};
  adapter.warnings = adapter.config.warnings();
  check_other_files(folder, adapter);
  const bool is_pickled = !adapter.file->name().ends_with(".safetensors");
  assign_tensors(is_pickled ? read_torch_file(adapter.file) : read_safetensors(adapter.file), model,
                 expert_layout, adapter);
  if (adapter.is_classifier) adapter.model_config = Config::read_if_present(folder / "config.json");
  adapter.sentence_files = read_sentence_files(folder);
  return adapter;
}

PeftAdapter assign_gguf(const fs::path& file, const ModuleTable& model) {
  const UnconvertedAdapter saved = read_gguf_adapter(file, model);
  PeftAdapter adapter{PeftConfig(saved.config), saved.file};
  assign_tensors(saved.tensors, model, {}, adapter);
  return adapter;
}

void warn_of_zero_alpha(PeftAdapter& adapter) {
  bool has_lora = false;
  for (const auto& [id, change] : adapter.changes) {
    if (change.lora_a && change.scale != 0) return;
    has_lora = has_lora || change.lora_a;
  }
  if (!has_lora) return;
  adapter.warnings.push_back(
      fmt::format("{} is 0, so the LoRA has no effect. Set it to the value of training.",
                  adapter.config.fields().where("lora_alpha")));
}

bool is_all_zeros(const StoredTensor& tensor) {
  return std::ranges::all_of(tensor.to_floats(), [](float value) { return value == 0; });
}

// In PEFT, tied modules share one tensor, so a weight loaded into one also changes the other.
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

// A config can declare tied embeddings although the checkpoint stores a head. As in transformers,
// they count as tied only if the two matrices are equal, here up to quantization error.
bool is_tied(const Module& head, const Module& embedding, const ModuleTable& model) {
  if (head.tied_to != nullptr || !head.is_tied_in_config) return head.tied_to != nullptr;
  if (!model.ledger().with_prefix(head.name + ".").front()->has_values) return true;
  const bool are_one = are_nearly_equal(model.read(head).weight, model.read(embedding).weight);
  model.release(head);
  model.release(embedding);
  return are_one;
}

void tie_head(PeftAdapter& adapter, const ModuleTable& model) {
  ModuleChange& embedding = adapter.change_of(model.token_embedding());
  ModuleChange& head = adapter.change_of(model.head());
  if (adapter.is_classifier || !(embedding.weight || head.weight || embedding.token_rows)) return;
  if (!is_tied(*head.module, *embedding.module, model)) return;
  share_weight(embedding, head, adapter.config);
  share_weight(head, embedding, adapter.config);
  share_tokens(embedding, head);
}

// Gemma 4 looks each token up in a second table.
void check_further_embeddings(PeftAdapter& adapter, const ModuleTable& model) {
  const ModuleChange& embedding = adapter.change_of(model.token_embedding());
  for (const Module& module : model.all()) {
    if (!is_indexed_by_token(module, model)) continue;
    const ModuleChange& other = adapter.change_of(module);
    const bool has_grown = embedding.rows() > embedding.module->rows;
    if (other.rows() >= embedding.rows() || (!has_grown && other.rows() >= module.rows)) continue;
    (has_grown ? embedding : other)
        .weight.value()
        .fail(fmt::format("leaves the embedding with {} tokens and '{}' with {}. After resizing a "
                          "vocabulary, save both: list them in modules_to_save.",
                          embedding.rows(), module.name, other.rows()));
  }
}

void check_vocabulary(PeftAdapter& adapter, const ModuleTable& model) {
  check_further_embeddings(adapter, model);
  const ModuleChange& embedding = adapter.change_of(model.token_embedding());
  const ModuleChange& head = adapter.change_of(model.head());
  if (adapter.is_classifier || head.module->is_absent() || embedding.rows() == head.rows()) return;
  (embedding.rows() != embedding.module->rows ? embedding : head)
      .weight.value()
      .fail(fmt::format("leaves the embedding with {} tokens and the head with {}. After resizing "
                        "a vocabulary, save both: "
                        "list them in modules_to_save.",
                        embedding.rows(), head.rows()));
}

void check_task(PeftAdapter& adapter, const ModuleTable& model) {
  const Config& fields = adapter.config.fields();
  const bool pools =
      adapter.is_classifier || adapter.sentence_files || !model.pooling()->has(Task::kGenerate);
  if (pools && !adapter.config.invocation_tokens().empty()) {
    fields.fail(
        "alora_invocation_tokens",
        "is set for a classifier or embedder, where PEFT never switches the adapter on. Train "
        "it as plain LoRA.");
  }
  const std::string type = adapter.config.text_of("task_type");
  const bool has_head = adapter.is_classifier || !model.pooling()->info.labels.empty();
  if (!has_head && (type == "SEQ_CLS" || type == "TOKEN_CLS")) {
    adapter.warnings.push_back(
        fmt::format("{} is {}, but the adapter has no 'score' head, so it {}.",
                    fields.where("task_type"), type, pools ? "embeds" : "generates"));
  }
}

void warn_of_missing_copies(PeftAdapter& adapter, const ModuleTable& model) {
  if (adapter.config.fields().is_blank("modules_to_save")) return;
  for (const Module& module : model.all()) {
    const auto found = adapter.changes.find(module.id);
    const ModuleChange* change = found == adapter.changes.end() ? nullptr : &found->second;
    if (change != nullptr && change->weight) continue;
    if (!adapter.config.copies(change != nullptr ? change->path : module.name)) continue;
    adapter.warnings.push_back(fmt::format(
        "{} covers '{}', but the file has no weight for it, so the model's own is used.",
        adapter.config.fields().where("modules_to_save"), module.name));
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

ModuleChange& PeftAdapter::change_of(const Module& module) {
  return changes.try_emplace(module.id, ModuleChange{&module, module.name}).first->second;
}

PeftAdapter read_peft_adapter(const fs::path& folder, const ModuleTable& model,
                              std::string_view expert_layout) {
  const std::optional<fs::path> gguf = find_gguf_adapter(folder);
  PeftAdapter adapter =
      gguf ? assign_gguf(*gguf, model) : assign_folder(folder, model, expert_layout);
  if (adapter.changes.empty() && adapter.as_stored.empty()) {
    throw CheckpointError(
        fmt::format("{}: holds no tensors. Save the adapter again.", adapter.file->name()));
  }
  drop_idle_head_layers(adapter, model);
  adapter.change_of(model.token_embedding());
  adapter.change_of(model.head());
  for (auto& [id, change] : adapter.changes) {
    change.token_ids = adapter.config.trained_tokens(change.path, id == model.token_embedding().id)
                           .value_or(std::vector<int>());
  }
  tie_head(adapter, model);
  for (auto& entry : adapter.changes) check_change(entry.second, adapter, model);
  check_vocabulary(adapter, model);
  check_head(adapter, model);
  check_task(adapter, model);
  warn_of_missing_copies(adapter, model);
  warn_of_zero_alpha(adapter);
  return adapter;
}

std::string version_of(const PeftAdapter& adapter) {
  // The config counts only by its effect, since PEFT writes its sets in a random order.
  Digest digest = Digest().with_bytes(adapter.file->bytes());
  for (const auto& [id, change] : adapter.changes) {
    digest = digest.with_value(change.scale).with_bytes(std::as_bytes(std::span(change.token_ids)));
  }
  const std::vector<int> invocation = adapter.config.invocation_tokens();
  digest = digest.with_bytes(std::as_bytes(std::span(invocation)));
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

bool is_untrained(const PeftAdapter& adapter) {
  bool has_lora = false;
  for (const auto& [id, change] : adapter.changes) {
    if (!change.lora_a || !change.lora_b) continue;
    if (!is_all_zeros(*change.lora_b) && !is_all_zeros(*change.lora_a)) return false;
    has_lora = true;
  }
  return has_lora;
}

void refuse_conflict(const StoredTensor& one, const StoredTensor& other) {
  one.fail(
      fmt::format("and '{}' make different claims on one module. Save the adapter again with "
                  "save_pretrained.",
                  printable(other.name)));
}

void require_both_halves(const ModuleChange::Slot& lora_a, const ModuleChange::Slot& lora_b) {
  if (lora_a.has_value() == lora_b.has_value()) return;
  (lora_a ? lora_a : lora_b)
      ->fail(fmt::format("is half of a LoRA, whose {} is missing. Save the adapter again.",
                         lora_a ? "lora_B" : "lora_A"),
             Fault::kMissingTensor);
}

}  // namespace graft
