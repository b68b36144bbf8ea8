#pragma once

#include <filesystem>
#include <vector>

#include "graft/channel_scales.h"
#include "modules/module_table.h"

namespace graft {

// As Engine's methods of these names.
std::vector<OriginalPart> original_parts(const ModuleTable& model);
ChannelScales fit_channel_scales(const std::filesystem::path& original, const ModuleTable& model);

}  // namespace graft
