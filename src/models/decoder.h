#pragma once

#include "models/decoder_config.h"
#include "models/model.h"

namespace graft {

// The pre-norm decoder that Llama, Mistral and Qwen share.
std::unique_ptr<Model> make_decoder(const DecoderConfig& config, const ModelParts& parts);

}  // namespace graft
