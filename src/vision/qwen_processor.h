#pragma once

#include "vision/vision.h"

// Every Qwen tower takes the whole image as one tile, from the same processor.

namespace graft {

ImageTokens read_qwen_tokens(const Config& root);

// `config` is the tower's.
Processor make_qwen_processor(const VisionParts& parts, const Config& config,
                              int default_patch_size);

}  // namespace graft
