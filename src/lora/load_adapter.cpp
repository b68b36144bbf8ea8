#include "lora/load_adapter.h"

#include <fmt/format.h>

#include "base/text.h"
#include "graft/errors.h"
#include "lora/bind_adapter.h"
#include "lora/fused_experts.h"
#include "lora/rebase/move_adapter.h"

namespace graft {
namespace {

void check_rank(const PeftAdapter& adapter, int max_rank) {
  for (const auto& [id, change] : adapter.changes) {
    if (!change.lora_a || change.lora_a->shape[0] <= max_rank) continue;
    change.lora_a->fail(fmt::format("has rank {}, above --max-lora-rank. Raise or drop that flag.",
                                    change.lora_a->shape[0]));
  }
}

std::shared_ptr<const LoraAdapter> move_and_bind(PeftAdapter& adapter, const ModuleTable& model,
                                                 const ChannelScales* scales) {
  AdapterInfo info{.version = version_of(adapter)};
  if (scales != nullptr) move_adapter(adapter, model, *scales, info);
  return bind_adapter(adapter, model, std::move(info));
}

}  // namespace

void check_expert_layout(std::string_view expert_layout) {
  if (expert_layout.empty() || expert_layout == kRankMajor || expert_layout == kGroupedByExpert)
    return;
  throw OptionError(fmt::format("--expert-lora-layout is '{}', where {} or {} is expected.",
                                printable(expert_layout), kRankMajor, kGroupedByExpert));
}

std::shared_ptr<const LoraAdapter> load_adapter(const std::filesystem::path& folder,
                                                const ModuleTable& model,
                                                std::optional<int> max_rank,
                                                const ChannelScales* scales,
                                                std::string_view expert_layout) {
  try {
    PeftAdapter adapter = read_peft_adapter(folder, model, expert_layout);
    if (max_rank) check_rank(adapter, *max_rank);
    if (is_untrained(adapter)) {
      adapter.warnings.push_back(
          fmt::format("{}: every LoRA has a factor of zeros, as before training, and so no effect.",
                      adapter.file->name()));
    }
    return move_and_bind(adapter, model, scales);
  } catch (const CheckpointError& error) {
    throw AdapterError(error.fault(), error.subject(), error.what());
  }
}

std::shared_ptr<const LoraAdapter> write_moved_adapter(const std::filesystem::path& folder,
                                                       const ModuleTable& model,
                                                       const ChannelScales& scales,
                                                       const std::filesystem::path& out,
                                                       const std::string& base_model_name,
                                                       std::string_view expert_layout) {
  if (std::error_code error; std::filesystem::equivalent(folder, out, error)) {
    throw AdapterError(fmt::format(
        "{}: writing here would overwrite the adapter. Give another folder.", out.string()));
  }
  try {
    PeftAdapter adapter = read_peft_adapter(folder, model, expert_layout);
    auto bound = move_and_bind(adapter, model, &scales);
    write_adapter(adapter, model, bound->info().is_moved, out, base_model_name);
    return bound;
  } catch (const CheckpointError& error) {
    throw AdapterError(error.fault(), error.subject(), error.what());
  }
}

}  // namespace graft
