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
  const ExpertLayer* layer = nullptr;
  std::string path;        // of the experts, in the model that was trained
  bool is_nested = false;  // whether another parameter's wrapper holds this one
  ModuleChange::Slot a;
  ModuleChange::Slot b;
};

// Splits each fused LoRA into a plain LoRA for each expert's projections. `layout` is the user's
// choice for files that do not record theirs, or empty.
void split_fused_loras(const std::vector<FusedLora>& loras, std::string_view layout,
                       PeftAdapter& adapter);

// Splits a saved copy of a fused weight or bias among the experts. Returns false if `parameter`,
// such as "gate_up_proj", names neither.
bool split_fused_parameter(const StoredTensor& tensor, const ExpertLayer& layer,
                           const std::string& path, std::string_view parameter,
                           PeftAdapter& adapter);

// Splits A or B of a LoRA on a module that holds one expert's gate and up.
void split_gate_up_lora(const StoredTensor& tensor, const ExpertLayer& layer, int expert,
                        const std::string& path, bool is_a, PeftAdapter& adapter);

// Reassembles the file's fused tensor from the experts' current, possibly rebased, slices.
StoredTensor join(const FusedTensor& fused, const PeftAdapter& adapter);

}  // namespace graft
