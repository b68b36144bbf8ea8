#include "lora/assign_tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "checkpoint/arrangement.h"
#include "checkpoint/module_names.h"
#include "lora/adapter_key.h"
#include "lora/adapter_pooling.h"
#include "lora/fused_experts.h"

namespace graft {
namespace {

using Part = AdapterKey::Part;

bool is_packing(const AdapterKey& key) {
  return key.part == Part::kParameter && key.parameter != "weight" && key.parameter != "bias";
}

bool are_equal(const StoredTensor& a, const StoredTensor& b) {
  // GGUF keeps a single number, such as a clipping bound, in F32. It may be infinite.
  if (a.dtype != b.dtype && a.num_elements() == 1 && b.num_elements() == 1) {
    if (!a.has_values) return true;
    float first = 0;
    float second = 0;
    widen(a.dtype, a.bytes.data(), {&first, 1});
    widen(b.dtype, b.bytes.data(), {&second, 1});
    return first == second;
  }
  return a.dtype == b.dtype && (!a.has_values || std::ranges::equal(a.bytes, b.bytes));
}

// Null if a module of this kind has no such part.
ModuleChange::Slot* find_slot(const AdapterKey& key, ModuleChange& change) {
  const Module::Kind kind = change.module->kind;
  const bool is_linear = kind == Module::Kind::kLinear || kind == Module::Kind::kHead;
  const bool has_tokens = change.is_embedding() || kind == Module::Kind::kHead;
  const auto only_if = [](bool fits, ModuleChange::Slot& slot) { return fits ? &slot : nullptr; };
  if (change.module->is_bare) return only_if(key.part == Part::kParameter, change.weight);
  switch (key.part) {
    case Part::kLoraA:
      return only_if(is_linear, change.lora_a);
    case Part::kLoraB:
      return only_if(is_linear, change.lora_b);
    case Part::kLoraBias:
      return only_if(is_linear, change.lora_bias);
    case Part::kEmbeddingA:
      return only_if(change.is_embedding(), change.lora_a);
    case Part::kEmbeddingB:
      return only_if(change.is_embedding(), change.lora_b);
    case Part::kMagnitude:
      return only_if(change.module->is_matrix(), change.magnitude);
    case Part::kTokenRows:
      return only_if(has_tokens, change.token_rows);
    default:
      return key.parameter == "weight" ? &change.weight
                                       : only_if(!change.is_embedding(), change.bias);
  }
}

class Assigner {
 public:
  Assigner(const ModuleTable& model, PeftAdapter& adapter) : model_(model), adapter_(adapter) {}

  void assign(const std::vector<StoredTensor>& tensors, std::string_view expert_layout) {
    std::vector<std::pair<const StoredTensor*, AdapterKey>> ordinary;
    // The modules that were saved in quantized form, so that their "weight" is not a plain weight.
    std::set<std::string> packed;
    for (const StoredTensor& tensor : tensors) {
      AdapterKey key = parse_adapter_key(tensor.name);
      if (key.part == Part::kUnused) continue;
      require_one_adapter(tensor, key);
      resolve_bare(key);
      if (set_aside(tensor, key) || take_for_experts(tensor, key) ||
          take_for_gate_up(tensor, key)) {
        continue;
      }
      if (is_packing(key) || (key.parameter == "weight" && size_of(tensor.dtype) == 1)) {
        packed.insert(key.module);
      }
      ordinary.emplace_back(&tensor, std::move(key));
    }
    for (const auto& [tensor, key] : ordinary) {
      if (key.part == Part::kParameter && key.parameter != "bias" && packed.contains(key.module)) {
        require_models_own(*tensor, key);
      } else if (!place_in_parts(*tensor, key)) {
        place(*tensor, key, module_of(*tensor, key));
      }
    }
    std::vector<FusedLora> loras;
    loras.reserve(fused_loras_.size());
    for (auto& [wrapper, lora] : fused_loras_) loras.push_back(std::move(lora));
    split_fused_loras(loras, expert_layout, adapter_);
    warn_of_set_aside();
  }

 private:
  [[noreturn]] void refuse_unknown(const StoredTensor& tensor, const AdapterKey& key) const {
    const bool is_lora = key.part == Part::kLoraA || key.part == Part::kLoraB;
    const auto is_parameter = [&](std::string_view name) {
      return model_.find(fmt::format("{}.{}", key.module, leaf_of(name))) != nullptr;
    };
    if (is_lora && (is_parameter("weight") ||
                    std::ranges::any_of(adapter_.config.target_parameters(), is_parameter))) {
      tensor.fail(
          "is LoRA on a parameter that belongs to no linear layer, patch embedding or expert, "
          "which graft does not apply. Merge the adapter into the model with PEFT, and serve that.",
          Fault::kUnsupported);
    }
    tensor.fail(
        "matches no module or parameter of the model, and ignoring it could change the answers. "
        "Check that the adapter was trained on this model.",
        Fault::kExtraTensor);
  }

  [[nodiscard]] const Module& module_of(const StoredTensor& tensor, const AdapterKey& key) const {
    const Module* module = find_adapted_module(model_, adapter_.config, key.module);
    if (module == nullptr) refuse_unknown(tensor, key);
    return *module;
  }

  // A bare tensor (one with no ".weight") is a module of its own. Rewrites its key as the "weight"
  // of that module.
  void resolve_bare(AdapterKey& key) const {
    if (key.part != Part::kParameter) return;
    std::string whole = fmt::format("{}.{}", key.module, key.parameter);
    const Module* module = model_.find(whole);
    if (module == nullptr || !module->is_bare) return;
    key.module = std::move(whole);
    key.parameter = "weight";
  }

  bool set_aside(const StoredTensor& tensor, const AdapterKey& key) {
    const std::string* reason = model_.reason_to_skip(fmt::format("{}.{}", key.module, key.suffix));
    if (reason == nullptr || model_.find(key.module) != nullptr) return false;
    adapter_.as_stored.push_back(tensor);
    set_aside_[*reason].push_back(&tensor);
    return true;
  }

  void warn_of_set_aside() {
    for (const auto& [reason, tensors] : set_aside_) {
      adapter_.warnings.push_back(fmt::format(
          "{}: {} of its tensors, such as '{}', have no effect because {}.", adapter_.file->name(),
          tensors.size(), printable(tensors.front()->name), reason));
    }
  }

  bool take_for_experts(const StoredTensor& tensor, const AdapterKey& key) {
    // PEFT nests one wrapper for each parameter that it adapts.
    std::string_view path = key.module;
    while (leaf_of(path) == "base_layer") path = parent_of(path);
    const ExpertLayer* layer = model_.find_experts(path);
    if (layer == nullptr) return false;
    if (split_fused_parameter(tensor, *layer, std::string(path), key.parameter, adapter_))
      return true;
    if (key.part != Part::kLoraA && key.part != Part::kLoraB) return false;
    FusedLora& lora =
        fused_loras_
            .try_emplace(key.module, FusedLora{layer, std::string(path), path != key.module})
            .first->second;
    ModuleChange::Slot& slot = key.part == Part::kLoraA ? lora.a : lora.b;
    if (slot && !are_equal(*slot, tensor)) refuse_conflict(tensor, *slot);
    slot = tensor;
    return true;
  }

  bool take_for_gate_up(const StoredTensor& tensor, const AdapterKey& key) {
    if (key.part != Part::kLoraA && key.part != Part::kLoraB) return false;
    const std::string name = common_name(key.module);
    if (leaf_of(name) != "gate_up_proj") return false;
    const ExpertLayer* layer = model_.find_experts(parent_of(parent_of(name)));
    if (layer == nullptr) return false;
    const Module* gate = model_.find(fmt::format("{}.gate_proj", parent_of(name)));
    if (gate == nullptr) return false;
    const auto expert = std::ranges::find(layer->experts, gate, &ExpertModules::gate);
    split_gate_up_lora(tensor, *layer, static_cast<int>(expert - layer->experts.begin()),
                       key.module, key.part == Part::kLoraA, adapter_);
    return true;
  }

  void require_models_own(const StoredTensor& tensor, const AdapterKey& key) const {
    model_.require_unchanged();
    const StoredTensor* own = nullptr;
    for (const std::string& name : spellings_of(fmt::format("{}.{}", key.module, key.parameter))) {
      if (own == nullptr) own = model_.ledger().find(name);
    }
    if (own == nullptr && model_.find(key.module) == nullptr) refuse_unknown(tensor, key);
    if (own == nullptr || !are_equal(restored(*own), tensor)) {
      tensor.fail(
          "is neither a plain weight nor a copy of a tensor of the model being served. If it "
          "belongs to a quantized base, serve the adapter on that checkpoint, or save it without "
          "the base's tensors.");
    }
    own->release();
  }

  void require_one_adapter(const StoredTensor& tensor, const AdapterKey& key) {
    if (key.adapter_name.empty()) return;
    if (adapter_name_.empty()) adapter_name_ = key.adapter_name;
    if (adapter_name_ == key.adapter_name) return;
    tensor.fail(fmt::format(
        "belongs to the adapter '{}', but the file also holds '{}'. Save one with save_pretrained.",
        printable(key.adapter_name), printable(adapter_name_)));
  }

  // For a module that the checkpoint stores in parts, as Arrangement::rows_in_whole describes. Each
  // part gets all of A, and its own rows of any other tensor.
  bool place_in_parts(const StoredTensor& tensor, const AdapterKey& key) {
    std::vector<const Module*> parts;
    Order order;
    while (const Module* part = model_.find(fmt::format("{}.{}", key.module, parts.size()))) {
      const StoredTensor* weight = model_.ledger().find(part->name + ".weight");
      if (weight == nullptr || !weight->arrangement) return false;
      std::ranges::copy(weight->arrangement->rows_in_whole, std::back_inserter(order));
      parts.push_back(part);
    }
    if (order.empty()) return false;
    const bool is_shared = key.part == Part::kLoraA;
    const StoredTensor ordered = is_shared ? tensor : restored(reorder_rows(tensor, order));
    for (int first = 0; const Module* part : parts) {
      place(is_shared ? tensor : slice(ordered, first, part->rows), key, *part);
      first += part->rows;
    }
    return true;
  }

  void place(const StoredTensor& tensor, const AdapterKey& key, const Module& module) {
    ModuleChange& change = adapter_.change_of(module);
    ModuleChange::Slot* slot = find_slot(key, change);
    if (slot == nullptr) refuse_unknown(tensor, key);
    const std::string weight = key.module + ".weight";
    const std::string& path = adapter_.config.targets_parameter(weight) ? weight : key.module;
    for (const StoredTensor* other : change.tensors()) {
      const bool is_rival =
          *slot && other == &**slot && (other->shape != tensor.shape || !are_equal(*other, tensor));
      if (is_rival || change.path != path) refuse_conflict(tensor, *other);
    }
    *slot = tensor;
    change.path = path;
    if (change.module->is_bare || !change.module->shape.empty()) {
      adapter_.as_stored.push_back(tensor);
    }
    if (slot == &change.weight) {
      adapter_.is_classifier |= module.has_labels;
      change.is_copy |=
          key.is_marked_as_copy || (key.suffix == "weight" && adapter_.config.copies(key.module));
    }
  }

  const ModuleTable& model_;
  PeftAdapter& adapter_;
  std::string adapter_name_;
  std::map<std::string, FusedLora> fused_loras_;                       // by the wrapper's path
  std::map<std::string, std::vector<const StoredTensor*>> set_aside_;  // by reason
};

}  // namespace

void assign_tensors(const std::vector<StoredTensor>& tensors, const ModuleTable& model,
                    std::string_view expert_layout, PeftAdapter& adapter) {
  Assigner(model, adapter).assign(tensors, expert_layout);
}

}  // namespace graft
