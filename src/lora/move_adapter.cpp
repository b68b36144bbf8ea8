#include "lora/move_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/safetensors_writer.h"
#include "graft/errors.h"
#include "lora/adapter_key.h"
#include "lora/dora.h"
#include "lora/matrices.h"

namespace graft {
namespace {

// In the metadata of a moved adapter: the fingerprint of the checkpoint that it was moved onto.
constexpr const char* kMovedOnto = "graft_moved_onto";

// What a quantizer did to one module. An empty list means nothing.
struct Rescaling {
  std::vector<float> row_divisors;
  std::vector<float> column_factors;
};

std::vector<Rescaling> rescalings_by_module(const ModuleTable& model, const ChannelScales& scales) {
  std::vector<Rescaling> all(model.all().size());
  for (const Fold& fold : model.folds()) {
    const auto found = scales.by_module.find(fold.source->name);
    if (found == scales.by_module.end()) continue;
    const std::vector<float>& s = found->second;
    if (std::ssize(s) != fold.source->rows ||
        !std::ranges::all_of(s, [](float x) { return x > 0 && std::isfinite(x); })) {
      throw CheckpointError(
          fmt::format("The channel scales of '{}' must be {} positive numbers. Fit them again.",
                      fold.source->name, fold.source->rows));
    }
    all[fold.source->id].row_divisors = s;
    for (const Module* target : fold.targets) {
      for (int col = 0; col < target->cols; ++col)
        all[target->id].column_factors.push_back(s[fold.channel_of(col)]);
    }
  }
  return all;
}

// Returns whether anything changed.
bool move_change(ModuleChange& change, const ModuleTable& model, const Rescaling& rescaling) {
  const auto& [rows, cols] = rescaling;
  bool has_changed = false;
  const auto move = [&](ModuleChange::Slot& slot, std::span<const float> row_divisors,
                        std::span<const float> column_factors) {
    if (!slot || (row_divisors.empty() && column_factors.empty())) return;
    slot = rescaled(*slot, row_divisors, column_factors);
    has_changed = true;
  };
  move(change.lora_a, {}, cols);
  move(change.lora_b, rows, {});
  move(change.lora_bias, rows, {});
  move(change.weight, rows, cols);
  move(change.bias, rows, {});
  if (change.magnitude && has_changed) {
    change.magnitude = with_values(*change.magnitude, change.magnitude->shape,
                                   moved_magnitudes(change, model, rows, cols));
  }
  return has_changed;
}

// Empty if graft has never moved the adapter.
std::string moved_onto(const PeftAdapter& adapter) {
  return adapter.file->name().ends_with(".safetensors") ? read_metadata(*adapter.file)[kMovedOnto]
                                                        : "";
}

void write_config(const PeftAdapter& adapter, const std::filesystem::path& file,
                  const std::string& base_model_name) {
  Json config = adapter.config.fields().json();
  config["base_model_name_or_path"] = base_model_name;
  if (config.contains("revision")) config["revision"] = nullptr;
  // Their tensors are those of plain LoRA by now.
  if (config.contains("use_qalora")) config["use_qalora"] = false;
  if (config.contains("use_bdlora")) config["use_bdlora"] = nullptr;
  const std::string text = config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  write_file(file, std::array{std::as_bytes(std::span(text))});
}

}  // namespace

void move_adapter(PeftAdapter& adapter, const ModuleTable& model, const ChannelScales& scales,
                  AdapterInfo& info) {
  if (scales.checkpoint != model.fingerprint()) {
    throw CheckpointError(
        "The channel scales were fitted for another checkpoint. Fit them with this engine.");
  }
  if (scales.verdict != ChannelScales::Verdict::kRescaled) {
    info.rebase_note = "Not moved. " + scales.summary;
    return;
  }
  const std::string earlier = moved_onto(adapter);
  if (earlier == model.fingerprint()) {
    info.rebase_note = "Not moved. It was already moved onto this checkpoint when it was written.";
    return;
  }
  if (!earlier.empty()) {
    info.warnings.push_back(fmt::format(
        "{}: was moved onto another checkpoint when it was written. Its original is now that "
        "checkpoint, and no longer the model that it was trained on.",
        adapter.file->name()));
  }
  const std::vector<Rescaling> rescalings = rescalings_by_module(model, scales);
  int num_moved = 0;
  for (ModuleChange& change : adapter.changes) {
    num_moved += move_change(change, model, rescalings[change.module->id]) ? 1 : 0;
  }
  info.is_moved = num_moved > 0;
  info.rebase_note = info.is_moved
                         ? fmt::format("Moved in {} modules. {}", num_moved, scales.summary)
                         : "Not moved. None of its modules has rescaled channels.";
}

void write_adapter(const PeftAdapter& adapter, const ModuleTable& model, bool is_moved,
                   const std::filesystem::path& folder, const std::string& base_model_name) {
  // A tied module holds the other one's tensor, under that one's name, which is written once.
  std::map<std::string, const StoredTensor*> by_key;
  for (const ModuleChange& change : adapter.changes) {
    for (const StoredTensor* tensor : change.tensors())
      by_key[parse_adapter_key(tensor->name).spelled_by_peft()] = tensor;
  }
  std::vector<StoredTensor> tensors;
  for (const auto& [key, tensor] : by_key) tensors.emplace_back(*tensor).name = key;
  Metadata metadata = {{"format", "pt"}};
  if (const std::string onto = is_moved ? model.fingerprint() : moved_onto(adapter); !onto.empty())
    metadata[kMovedOnto] = onto;
  write_safetensors(folder / "adapter_model.safetensors", std::move(tensors), metadata);
  write_config(adapter, folder / "adapter_config.json", base_model_name);
}

}  // namespace graft
