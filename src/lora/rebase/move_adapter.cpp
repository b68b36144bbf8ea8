#include "lora/rebase/move_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/safetensors_writer.h"
#include "graft/errors.h"
#include "lora/adapter_key.h"
#include "lora/dora.h"
#include "lora/fused_experts.h"
#include "lora/matrices.h"

namespace graft {
namespace {

// The metadata key under which a rebased adapter stores its target checkpoint's fingerprint.
constexpr const char* kMovedOnto = "graft_moved_onto";

// The channel scales that a quantizer folded into one module. An empty list means no scaling.
struct Rescaling {
  std::vector<float> row_divisors;
  std::vector<float> column_factors;
};

// For the modules that the adapter has, by id.
std::map<int, Rescaling> rescalings_by_module(const PeftAdapter& adapter, const ModuleTable& model,
                                              const ChannelScales& scales) {
  std::map<int, Rescaling> all;
  for (const Fold& fold : model.folds()) {
    const auto found = scales.by_module.find(fold.source->name);
    if (found == scales.by_module.end() || found->second.empty()) continue;
    const std::vector<float>& s = found->second;
    if (std::ssize(s) != fold.num_channels() ||
        !std::ranges::all_of(s, [](float x) { return x > 0 && std::isfinite(x); })) {
      throw CheckpointError(
          fmt::format("The channel scales of '{}' must be {} positive numbers. Fit them again.",
                      fold.source->name, fold.num_channels()));
    }
    if (adapter.changes.contains(fold.source->id)) {
      std::vector<float>& divisors = all[fold.source->id].row_divisors;
      divisors.assign(fold.first_row, 1.0F);
      divisors.insert(divisors.end(), s.begin(), s.end());
    }
    for (const Module* target : fold.targets) {
      if (!adapter.changes.contains(target->id)) continue;
      std::vector<float>& factors = all[target->id].column_factors;
      for (int col = 0; col < target->cols; ++col) factors.push_back(s[fold.channel_of(col)]);
    }
  }
  return all;
}

void warn_of_unfitted(const PeftAdapter& adapter, const ModuleTable& model,
                      const ChannelScales& scales, AdapterInfo& info) {
  const auto is_adapted = [&](const Module* module) {
    const auto found = adapter.changes.find(module->id);
    return found != adapter.changes.end() && !found->second.tensors().empty();
  };
  std::vector<const Module*> sources;
  for (const Fold& fold : model.folds()) {
    const auto found = scales.by_module.find(fold.source->name);
    if (found == scales.by_module.end() || !found->second.empty()) continue;
    if (is_adapted(fold.source) || std::ranges::any_of(fold.targets, is_adapted)) {
      sources.push_back(fold.source);
    }
  }
  if (sources.empty()) return;
  info.warnings.push_back(fmt::format(
      "{}: stays as stored in {} places whose channel scales could not be fitted, such as after "
      "'{}'. If the quantizer rescaled them, the adapter is harmed there. Name a folder with the "
      "whole original with --lora-base-model.",
      adapter.file->name(), sources.size(), sources.front()->name));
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
  // For a norm that computes with 1 + w, the quantizer divided 1 + w, not w.
  const bool adds_one = change.weight && change.module->adds_one;
  if (adds_one) change.weight = shifted(*change.weight, 1);
  move(change.weight, rows, cols);
  if (adds_one) change.weight = shifted(*change.weight, -1);
  move(change.bias, rows, {});
  if (change.magnitude && has_changed) {
    change.magnitude = with_values(*change.magnitude, change.magnitude->shape,
                                   moved_magnitudes(change, model, rows, cols));
  }
  return has_changed;
}

// The fingerprint of the checkpoint that the adapter was rebased onto. Empty if it never was.
std::string moved_onto(const PeftAdapter& adapter) {
  return adapter.file->name().ends_with(".safetensors") ? read_metadata(*adapter.file)[kMovedOnto]
                                                        : "";
}

void write_config(const PeftAdapter& adapter, const std::filesystem::path& file,
                  const std::string& base_model_name) {
  Json config = adapter.config.fields().json();
  config["base_model_name_or_path"] = base_model_name;
  if (config.contains("revision")) config["revision"] = nullptr;
  // check_change() has already expanded QALoRA and BD-LoRA tensors to plain LoRA.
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
  warn_of_unfitted(adapter, model, scales, info);
  if (scales.verdict != ChannelScales::Verdict::kRescaled) {
    info.rebase_note = "Not rebased. " + scales.summary;
    return;
  }
  const std::string earlier = moved_onto(adapter);
  if (earlier == model.fingerprint()) {
    info.rebase_note = "Not rebased. It was written already rebased onto this checkpoint.";
    return;
  }
  if (!earlier.empty()) {
    info.warnings.push_back(fmt::format(
        "{}: was rebased onto another checkpoint when it was written. Its original is now that "
        "checkpoint, and no longer the model that it was trained on.",
        adapter.file->name()));
  }
  int num_moved = 0;
  for (const auto& [id, rescaling] : rescalings_by_module(adapter, model, scales)) {
    num_moved += move_change(adapter.changes.at(id), model, rescaling) ? 1 : 0;
  }
  info.is_moved = num_moved > 0;
  info.rebase_note = info.is_moved
                         ? fmt::format("Rebased in {} modules. {}", num_moved, scales.summary)
                         : "Not rebased. None of its modules has rescaled channels.";
}

void write_adapter(const PeftAdapter& adapter, const ModuleTable& model, bool is_moved,
                   const std::filesystem::path& folder, const std::string& base_model_name) {
  // Tied modules hold the same tensor under one name, so keying by name writes it once.
  std::map<std::string, StoredTensor> by_key;
  const auto put = [&](const StoredTensor& tensor) {
    by_key[parse_adapter_key(tensor.name).spelled_by_peft()] = tensor;
  };
  for (const auto& [id, change] : adapter.changes) {
    for (const StoredTensor* tensor : change.tensors()) put(*tensor);
    if (change.module->is_conv1d() && change.weight) put(transposed(*change.weight));
  }
  for (const FusedTensor& fused : adapter.fused) put(join(fused, adapter));
  // Folds never involve a convolution or a bare tensor, so these are written unchanged.
  for (const StoredTensor& tensor : adapter.as_stored) put(tensor);
  std::vector<StoredTensor> tensors;
  for (const auto& [key, tensor] : by_key) tensors.emplace_back(tensor).name = key;
  Metadata metadata = {{"format", "pt"}};
  if (const std::string onto = is_moved ? model.fingerprint() : moved_onto(adapter); !onto.empty())
    metadata[kMovedOnto] = onto;
  write_safetensors(folder / "adapter_model.safetensors", std::move(tensors), metadata);
  write_config(adapter, folder / "adapter_config.json", base_model_name);
}

}  // namespace graft
