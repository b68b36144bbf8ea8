#pragma once

#include <string_view>

#include "checkpoint/config.h"

namespace graft {

// A model's config with the JSON object of --hf-overrides, as Config::patched() gives it, except:
// - A key at the top also reaches the nested config of a multimodal model's decoder.
// - RoPE's settings reach the place where this config keeps them. A new scaling replaces the old
//   one, and keeps the base frequency and the layout of the channels unless it names them.
Config with_overrides(const Config& config, std::string_view overrides);

}  // namespace graft
