#pragma once

#include <filesystem>
#include <string>

#include "graft/adapter.h"
#include "graft/channel_scales.h"
#include "lora/peft_adapter.h"

// Every failure here is a CheckpointError.

namespace graft {

// Rebases an adapter that was trained on the original model behind `scales`, so that it has the
// same effect on `model`. Records the outcome in `info`.
void move_adapter(PeftAdapter& adapter, const ModuleTable& model, const ChannelScales& scales,
                  AdapterInfo& info);

// Writes an adapter for `model` as PEFT would save it.
void write_adapter(const PeftAdapter& adapter, const ModuleTable& model, bool is_moved,
                   const std::filesystem::path& folder, const std::string& base_model_name);

}  // namespace graft
