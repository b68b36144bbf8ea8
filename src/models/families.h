#pragma once

#include "models/model.h"

namespace graft {

std::unique_ptr<Model> make_llama(const ModelParts& parts);
std::unique_ptr<Model> make_mistral(const ModelParts& parts);
std::unique_ptr<Model> make_qwen2(const ModelParts& parts);
std::unique_ptr<Model> make_qwen3(const ModelParts& parts);

}  // namespace graft
