#include "lora/load_adapter.h"

#include <fmt/format.h>

#include "checkpoint/safetensors.h"
#include "graft/errors.h"
#include "lora/peft_config.h"

namespace graft {
namespace {

constexpr std::string_view kKeyPrefix = "base_model.model.";
constexpr std::string_view kOtherModel = "Check that the adapter was trained on this model.";

Digest with_tensor(const Digest& digest, const StoredTensor& tensor) {
  return digest.with_value(tensor.dtype).with_bytes(tensor.bytes);
}

std::shared_ptr<const LoraAdapter> load(const std::filesystem::path& folder,
                                        const ModuleTable& model, std::optional<int> max_rank) {
  const PeftConfig config(Config::read(folder / "adapter_config.json"));
  const auto file = FileBytes::read(folder / "adapter_model.safetensors");
  Ledger ledger(file->name(), read_safetensors(file));

  std::vector<ModuleOverride> overrides(model.all().size());
  AdapterInfo info{.warnings = config.warnings()};
  Digest digest = model.identity();
  for (const Module& module : model.all()) {
    const std::string key = fmt::format("{}{}.lora_", kKeyPrefix, module.name);
    if (module.weight == nullptr || ledger.with_prefix(key).empty()) continue;
    const StoredTensor& a = ledger.take(key + "A.weight");
    const StoredTensor& b = ledger.take(key + "B.weight");
    const int rank = config.rank_of(module.name);
    a.require_shape({rank, module.cols}, kOtherModel);
    b.require_shape({module.rows, rank}, kOtherModel);
    if (rank > max_rank.value_or(rank)) {
      a.fail(fmt::format("has rank {}, above --max-lora-rank. Raise or drop that flag.", rank));
    }
    ModuleOverride& change = overrides[module.id];
    change.lora_a = model.backend().make_weight(dense_weight(a), WeightUse::kAdapter);
    change.lora_b = model.backend().make_weight(dense_weight(b), WeightUse::kAdapter);
    change.scale = config.scale_of(module.name);
    digest = with_tensor(with_tensor(digest.with_value(module.id).with_value(change.scale), a), b);
    info.rank = std::max(info.rank, rank);
    info.num_modules += 1;
    info.size_bytes += change.lora_a->size_bytes() + change.lora_b->size_bytes();
  }
  ledger.require_balanced(kOtherModel);
  if (info.num_modules == 0) {
    throw CheckpointError(
        fmt::format("{}: holds no tensors. Save the adapter again.", file->name()));
  }
  return std::make_shared<LoraAdapter>(model, std::move(overrides), digest, std::move(info));
}

}  // namespace

std::shared_ptr<const LoraAdapter> load_adapter(const std::filesystem::path& folder,
                                                const ModuleTable& model,
                                                std::optional<int> max_rank) {
  try {
    return load(folder, model, max_rank);
  } catch (const CheckpointError& error) {
    throw AdapterError(error.what());
  }
}

}  // namespace graft
