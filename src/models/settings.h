#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config_sizes.h"

// Values of a decoder's config that several families read alike. These throw CheckpointError.

namespace graft {

// A number above 0, or nothing if the key is absent or null.
std::optional<float> find_positive(const Config& config, const char* key);

// A length that is `fallback` if the key is absent, and off if it is null.
std::optional<int> read_window_size(const Config& config, const char* key, int fallback);

// For each layer, whether `layer_types` lists it as `other` rather than full_attention. Without
// that key, returns `fallback`, which has an entry for each layer. An empty `other` allows only
// full_attention.
std::vector<bool> read_layer_types(const Config& config, std::string_view other,
                                   std::vector<bool> fallback);

// True for every layer but each `interval`th.
std::vector<bool> all_but_every(int interval, int num_layers);

// Fails unless the list under `key` has an entry for each layer.
void require_one_for_each_layer(const Config& config, const char* key, std::size_t size,
                                int num_layers);

}  // namespace graft
