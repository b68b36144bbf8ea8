#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/operands.h"
#include "checkpoint/config_sizes.h"

// Values of a decoder's config that several families read alike. These throw CheckpointError.

namespace graft {

// A number above 0, or nothing if the key is absent or null.
std::optional<float> find_positive(const Config& config, const char* key);
float read_positive(const Config& config, const char* key, double fallback);

// A whole number from 0 to kMaxCount.
int read_count(const Config& config, const char* key, int fallback);

// The first of a key's spellings that the config has a value for, or else the first of all.
const char* first_key_of(const Config& config, std::initializer_list<const char*> keys);

// Fails if the key is set to anything but `only`.
void require_value(const Config& config, const char* key, std::string_view only);

// A length that is `fallback` if the key is absent, and off if it is null.
std::optional<int> read_window_size(const Config& config, const char* key,
                                    std::optional<int> fallback = {});

// The entries of `layer_types` or `layers_block_type`, with the older "mamba" and "attention"
// turned into linear_attention and full_attention.
std::optional<std::vector<std::string>> find_layer_types(const Config& config);
const char* layer_types_key(const Config& config);

// For each layer, whether `layer_types` lists it as `other` rather than full_attention. Without
// that key, returns `fallback`, which has an entry for each layer. An empty `other` allows only
// full_attention.
std::vector<bool> read_layer_types(const Config& config, std::string_view other,
                                   std::vector<bool> fallback);

// Each layer's window: `window` where layer_types, or else `slides`, says sliding_attention.
std::vector<AttentionWindow> read_windows(const Config& config, std::optional<int> window,
                                          std::vector<bool> slides);

// For each layer, whether it has RoPE. Despite its name, no_rope_layers has a 1 for those.
std::vector<bool> read_rope_layers(const Config& config, int num_layers);

// True for every layer but each `interval`th.
std::vector<bool> all_but_every(int interval, int num_layers);

// Fails unless the list under `key` has an entry for each layer.
void require_one_for_each_layer(const Config& config, const char* key, std::size_t size,
                                int num_layers);

}  // namespace graft
