#pragma once

#include <string_view>

#include "checkpoint/config.h"

namespace graft {

// Applies the JSON object of --hf-overrides to a config, as Config::patched() does, except:
// - A top-level key also applies to the nested decoder config of a multimodal model.
// - RoPE settings are written wherever this config keeps them. A new scaling replaces the old one,
//   but keeps rope_theta, partial_rotary_factor and the mrope keys unless it sets them.
Config with_overrides(const Config& config, std::string_view overrides);

}  // namespace graft
