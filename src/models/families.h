#pragma once

#include "models/decoder_builder.h"

namespace graft {

// These throw CheckpointError.
DecoderSpec make_llama(const FamilyParts& parts);
DecoderSpec make_mistral(const FamilyParts& parts);
DecoderSpec make_qwen2(const FamilyParts& parts);
DecoderSpec make_qwen3(const FamilyParts& parts);
DecoderSpec make_qwen3_moe(const FamilyParts& parts);
DecoderSpec make_qwen2_vl(const FamilyParts& parts);
DecoderSpec make_qwen3_vl(const FamilyParts& parts);
DecoderSpec make_qwen3_vl_moe(const FamilyParts& parts);
DecoderSpec make_qwen3_5(const FamilyParts& parts);
DecoderSpec make_qwen3_5_moe(const FamilyParts& parts);
DecoderSpec make_llama4(const FamilyParts& parts);
DecoderSpec make_gemma3(const FamilyParts& parts);
DecoderSpec make_gemma4(const FamilyParts& parts);
DecoderSpec make_mixtral(const FamilyParts& parts);
DecoderSpec make_ministral3(const FamilyParts& parts);
DecoderSpec make_gemma2(const FamilyParts& parts);
DecoderSpec make_gemma4_unified(const FamilyParts& parts);
DecoderSpec make_gpt_oss(const FamilyParts& parts);
DecoderSpec make_gpt2(const FamilyParts& parts);
DecoderSpec make_phi3(const FamilyParts& parts);
DecoderSpec make_glm4_moe(const FamilyParts& parts);
DecoderSpec make_deepseek_v3(const FamilyParts& parts);
DecoderSpec make_granite(const FamilyParts& parts);
DecoderSpec make_granite_moe(const FamilyParts& parts);
DecoderSpec make_granite_hybrid(const FamilyParts& parts);
DecoderSpec make_nemotron_h(const FamilyParts& parts);
DecoderSpec make_lfm2(const FamilyParts& parts);
DecoderSpec make_lfm2_moe(const FamilyParts& parts);
DecoderSpec make_qwen3_next(const FamilyParts& parts);
DecoderSpec make_olmo3(const FamilyParts& parts);
DecoderSpec make_smollm3(const FamilyParts& parts);
DecoderSpec make_muse_glimmer(const FamilyParts& parts);

}  // namespace graft
