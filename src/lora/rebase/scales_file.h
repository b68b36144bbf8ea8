#pragma once

#include <filesystem>

#include "graft/channel_scales.h"
#include "modules/module_table.h"

namespace graft {

// Reads what ChannelScales::save wrote for this checkpoint. Throws AdapterError.
ChannelScales load_channel_scales(const std::filesystem::path& file, const ModuleTable& model);

}  // namespace graft
