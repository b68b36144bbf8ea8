#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/ledger.h"

namespace graft {

inline constexpr const char* kSingleWeightFile = "model.safetensors";

// Maps a model folder's weights: the files that its index lists, or else model.safetensors, or else
// every safetensors file, or else pytorch_model.bin or its shards. As in transformers, a whole file
// wins over an index that does not list it. Tensor names are normalized with plain_name().
// `only_consolidated` asks for Mistral's consolidated.safetensors or its shards instead.
std::vector<StoredTensor> map_model_tensors(const std::filesystem::path& folder,
                                            bool only_consolidated = false);

// The names of the files at the top of a folder that look like weights, and are not a trainer's
// state. They are sorted.
std::vector<std::string> list_weight_files(const std::filesystem::path& folder);

// The weight files from which the ledger has no tensor.
std::vector<std::string> list_unread_files(const std::filesystem::path& folder,
                                           const Ledger& ledger);

}  // namespace graft
