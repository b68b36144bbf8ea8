#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/ledger.h"

// The tensors of Mistral's consolidated.safetensors. They have other names than Hugging Face's, and
// in q and k the two channels that RoPE turns together are neighbours.

namespace graft {

bool has_mistral_names(const std::vector<StoredTensor>& tensors);

// A ledger of the same tensors as transformers has them for `config`, which is a config.json.
std::unique_ptr<Ledger> ledger_of_mistral(std::string source, std::vector<StoredTensor> tensors,
                                          const Config& config, bool has_values);

}  // namespace graft
