#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/ledger.h"

namespace graft {

inline constexpr const char* kSingleWeightFile = "model.safetensors";

// Maps a model folder's weights: the files that its index lists, or else model.safetensors, or else
// every safetensors file. As in transformers, model.safetensors wins over an index that does not
// list it. Tensor names are normalized with plain_name().
std::vector<StoredTensor> map_model_tensors(const std::filesystem::path& folder);

// The names of the files at the top of a folder that look like weights, and are not a trainer's
// state. They are sorted.
std::vector<std::string> list_weight_files(const std::filesystem::path& folder);

// The weight files from which the ledger has no tensor.
std::vector<std::string> list_unread_files(const std::filesystem::path& folder,
                                           const Ledger& ledger);

}  // namespace graft
