#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"

// Values of a decoder's config that several families read alike. These throw CheckpointError.

namespace graft {

// Far above any model's, and low enough that products of them fit an int.
inline constexpr int kMaxWidth = 1 << 24;
inline constexpr int kMaxCount = 1 << 12;
inline constexpr int kMaxPositions = 1 << 30;

// A whole number from 1 to `most`. With no fallback, the key is required.
int read_size(const Config& config, const char* key, std::optional<int> fallback, int most);

// A number above 0, or nothing if the key is absent or null.
std::optional<float> find_positive(const Config& config, const char* key);

// A length that is `fallback` if the key is absent, and off if it is null.
std::optional<int> read_reach(const Config& config, const char* key, int fallback);

// Whether `layer_types` gives each layer the type `other` and not full_attention. Without that list
// it is `fallback`, which has an entry for each layer. An empty `other` allows only full layers.
std::vector<bool> read_layer_types(const Config& config, std::string_view other,
                                   std::vector<bool> fallback);

// True for every layer but each `interval`th.
std::vector<bool> all_but_every(int interval, int num_layers);

// Fails unless the list under `key` has an entry for each layer.
void require_one_for_each_layer(const Config& config, const char* key, std::size_t size,
                                int num_layers);

}  // namespace graft
