#pragma once

#include <filesystem>
#include <vector>

#include "graft/channel_scales.h"
#include "modules/module_table.h"

namespace graft {

// See Engine::original_parts and Engine::fit_channel_scales.
std::vector<OriginalPart> original_parts(const ModuleTable& model);
ChannelScales fit_channel_scales(const std::filesystem::path& original, const ModuleTable& model);

}  // namespace graft
