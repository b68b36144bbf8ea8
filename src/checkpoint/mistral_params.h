#pragma once

#include "checkpoint/config.h"
#include "checkpoint/side_configs.h"

namespace graft {

// Mistral's params.json as the config.json of the same model. Adds the processor's and generation's
// settings to `side_configs`. Throws CheckpointError for a key that has no counterpart.
Config config_of_mistral_params(const Config& params, SideConfigs& side_configs);

}  // namespace graft
