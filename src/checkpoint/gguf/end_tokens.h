#pragma once

#include <vector>

#include "checkpoint/gguf/file.h"

namespace graft::gguf {

// The tokens that end a reply, with EOS first. A file has at most three such ids, where the
// original's generation_config.json may list more, so the others are found by their texts.
std::vector<int> end_tokens(const GgufFile& file);

}  // namespace graft::gguf
