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

// The tensors of one of PEFT's parameter wrappers. Its keys do not name the parameter.
struct FusedLora {
  const std::vector<ExpertModules>* experts = nullptr;
  std::string path;  // of the experts, in the model that was trained
  ModuleChange::Slot a;
  ModuleChange::Slot b;
};

// Gives each expert's projections their share, as plain LoRA. `layout` is the user's choice for
// files that do not say, or empty.
void split_fused_loras(const std::vector<FusedLora>& loras, std::string_view layout,
                       PeftAdapter& adapter);

// Likewise for a saved copy of the parameter "gate_up_proj" or "down_proj".
void split_fused_weight(const StoredTensor& tensor, const std::vector<ExpertModules>& experts,
                        const std::string& path, bool is_gate_up, PeftAdapter& adapter);

// The file's tensor again, from the shares as they are now.
StoredTensor join(const FusedTensor& fused, const PeftAdapter& adapter);

}  // namespace graft
