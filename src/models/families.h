#pragma once

#include "models/decoder_builder.h"

namespace graft {

// These throw CheckpointError.
DecoderSpec make_llama(const FamilyParts& parts);
DecoderSpec make_mistral(const FamilyParts& parts);
DecoderSpec make_qwen2(const FamilyParts& parts);
DecoderSpec make_qwen3(const FamilyParts& parts);
DecoderSpec make_qwen3_moe(const FamilyParts& parts);
DecoderSpec make_qwen3_5(const FamilyParts& parts);
DecoderSpec make_qwen3_5_moe(const FamilyParts& parts);
DecoderSpec make_llama4(const FamilyParts& parts);
DecoderSpec make_gemma3(const FamilyParts& parts);
DecoderSpec make_gemma4(const FamilyParts& parts);

}  // namespace graft
