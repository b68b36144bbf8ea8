#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lora/peft_adapter.h"

// PEFT adapts and saves all of a layer's experts in one tensor, whether or not the checkpoint being
// served fuses them. Every failure here is a CheckpointError.

namespace graft {

// Values of "lora_B_layout": whether expert e of E owns the columns e, e + E, ... of B, as in PEFT,
// or consecutive ones, as Unsloth once trained them.
inline constexpr std::string_view kRankMajor = "rank_major";
inline constexpr std::string_view kGroupedByExpert = "grouped_by_expert";

// The tensors of one of PEFT's parameter wrappers. Their keys do not name the adapted parameter.
struct FusedLora {
  const std::vector<ExpertModules>* experts = nullptr;
  std::string path;  // of the experts, in the model that was trained
  ModuleChange::Slot a;
  ModuleChange::Slot b;
};

// Splits each fused LoRA into a plain LoRA for each expert's projections. `layout` is the user's
// choice for files that do not record theirs, or empty.
void split_fused_loras(const std::vector<FusedLora>& loras, std::string_view layout,
                       PeftAdapter& adapter);

// Splits a saved copy of the parameter "gate_up_proj" or "down_proj" among the experts.
void split_fused_weight(const StoredTensor& tensor, const std::vector<ExpertModules>& experts,
                        const std::string& path, bool is_gate_up, PeftAdapter& adapter);

// Reassembles the file's fused tensor from the experts' current, possibly rebased, slices.
StoredTensor join(const FusedTensor& fused, const PeftAdapter& adapter);

}  // namespace graft
