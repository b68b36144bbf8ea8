#include "lora/assign_tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "lora/adapter_key.h"

namespace graft {
namespace {

using Part = AdapterKey::Part;

bool is_score(const AdapterKey& key) { return key.module == "score" || key.module == "classifier"; }

bool is_packing(const AdapterKey& key) {
  return key.part == Part::kParameter && key.parameter != "weight" && key.parameter != "bias";
}

bool are_equal(const StoredTensor& a, const StoredTensor& b) {
  return a.dtype == b.dtype && std::ranges::equal(a.bytes, b.bytes);
}

// Null if a module of this kind has no such part.
ModuleChange::Slot* find_slot(const AdapterKey& key, ModuleChange& change) {
  const Module::Kind kind = change.module->kind;
  const bool is_linear = kind == Module::Kind::kLinear || kind == Module::Kind::kHead;
  const bool has_tokens = change.is_embedding() || (kind == Module::Kind::kHead && !is_score(key));
  const auto only_if = [](bool fits, ModuleChange::Slot& slot) { return fits ? &slot : nullptr; };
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
      return only_if(kind != Module::Kind::kNorm, change.magnitude);
    case Part::kTokenRows:
      return only_if(has_tokens, change.token_rows);
    default:
      return key.parameter == "weight" ? &change.weight : only_if(is_linear, change.bias);
  }
}

class Assigner {
 public:
  Assigner(const ModuleTable& model, PeftAdapter& adapter) : model_(model), adapter_(adapter) {
    for (const Module& module : model.all()) {
      adapter.changes.push_back({&module, module.name});
    }
  }

  void assign(const std::vector<StoredTensor>& tensors) {
    std::vector<AdapterKey> keys;
    // The modules that were saved in a quantizer's packing, whose "weight" is packed too.
    std::set<std::string> packed;
    for (const StoredTensor& tensor : tensors) {
      const AdapterKey& key = keys.emplace_back(parse_adapter_key(tensor.name));
      if (is_packing(key) || (key.parameter == "weight" && size_of(tensor.dtype) == 1))
        packed.insert(key.module);
    }
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const AdapterKey& key = keys[i];
      if (key.part == Part::kUnused) continue;
      if (key.part == Part::kParameter && key.parameter != "bias" && packed.contains(key.module)) {
        require_models_own(tensors[i], key);
      } else {
        place(tensors[i], key);
      }
    }
  }

 private:
  [[noreturn]] static void refuse_unknown(const StoredTensor& tensor) {
    tensor.fail(
        "matches no module or parameter of the model, and ignoring it could change the answers. "
        "Check that the adapter was trained on this model.");
  }

  [[nodiscard]] const Module& module_of(const StoredTensor& tensor, const AdapterKey& key) const {
    if (is_score(key)) return *adapter_.change_of(Module::Kind::kHead).module;
    const Module* module = model_.find(key.module);
    if (module == nullptr) refuse_unknown(tensor);
    return *module;
  }

  void require_models_own(const StoredTensor& tensor, const AdapterKey& key) const {
    const std::string name = fmt::format("{}.{}", module_of(tensor, key).name, key.parameter);
    const StoredTensor* own = model_.ledger().find(name);
    if (own == nullptr || !are_equal(*own, tensor)) {
      tensor.fail(
          "is neither a plain weight nor a copy of a tensor of the model being served. If it "
          "belongs to a "
          "quantized base, serve the adapter on that checkpoint, or save it without the base's "
          "tensors.");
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

  void place(const StoredTensor& tensor, const AdapterKey& key) {
    require_one_adapter(tensor, key);
    ModuleChange& change = adapter_.changes[module_of(tensor, key).id];
    ModuleChange::Slot* slot = find_slot(key, change);
    if (slot == nullptr) refuse_unknown(tensor);
    for (const StoredTensor* other : change.tensors()) {
      const bool is_rival =
          *slot && other == &**slot && (other->shape != tensor.shape || !are_equal(*other, tensor));
      if (!is_rival && change.path == key.module) continue;
      tensor.fail(
          fmt::format("and '{}' make different claims on one module. Save the adapter again with "
                      "save_pretrained.",
                      printable(other->name)));
    }
    *slot = tensor;
    change.path = key.module;
    adapter_.is_classifier |= is_score(key);
    if (slot == &change.weight) {
      change.is_copy |=
          key.is_marked_as_copy || (key.suffix == "weight" && adapter_.config.copies(key.module));
    }
  }

  const ModuleTable& model_;
  PeftAdapter& adapter_;
  std::string adapter_name_;
};

}  // namespace

void assign_tensors(const std::vector<StoredTensor>& tensors, const ModuleTable& model,
                    PeftAdapter& adapter) {
  Assigner(model, adapter).assign(tensors);
}

}  // namespace graft
