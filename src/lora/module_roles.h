#pragma once

#include "checkpoint/module_names.h"
#include "modules/module_table.h"

namespace graft {

// As opposed to a vision tower or its projector.
inline bool is_in_decoder(const Module& module, const ModuleTable& model) {
  return &module == &model.head() ||
         module.name.starts_with(parent_of(model.token_embedding().name));
}

// As opposed to a table of positions.
inline bool is_indexed_by_token(const Module& module, const ModuleTable& model) {
  return module.kind == Module::Kind::kEmbedding && is_in_decoder(module, model);
}

}  // namespace graft
