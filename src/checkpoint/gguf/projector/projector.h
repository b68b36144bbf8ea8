#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/layout.h"

namespace graft::gguf {

// The vision tower that llama.cpp keeps in a file of its own, as a part of one model.
struct Projector {
  Config config;     // the whole model's config.json
  Config processor;  // its preprocessor_config.json
  RestoredTensors tensors;
};

// The projector that `source` names, or else the one beside `model` that fits it, if any. `config`
// is the model's, and is kept if it describes a tower. What was chosen, passed over or assumed is
// added to `remarks`. Throws CheckpointError, but not for a file that `source` does not name.
std::optional<Projector> find_projector(const CheckpointSource& source, const GgufFile& model,
                                        const Config& config, Remarks& remarks);

}  // namespace graft::gguf
