#pragma once

#include "models/encoders/encoder_builder.h"

namespace graft {

// These throw CheckpointError.
EncoderSpec make_bert(const ModelParts& parts);
EncoderSpec make_roberta(const ModelParts& parts);
EncoderSpec make_distilbert(const ModelParts& parts);
EncoderSpec make_mpnet(const ModelParts& parts);
EncoderSpec make_modernbert(const ModelParts& parts);

}  // namespace graft
