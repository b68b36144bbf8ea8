#pragma once

#include "checkpoint/module_names.h"
#include "modules/module_table.h"

namespace graft {

// Whether the module belongs to the language model, and not to a vision tower or its projector.
inline bool is_in_decoder(const Module& module, const ModuleTable& model) {
  std::string_view root = parent_of(model.token_embedding().name);
  // An encoder keeps its tables in a module beside its layers.
  if (leaf_of(root) == "embeddings") root = parent_of(root);
  return &module == &model.head() || module.name.starts_with(root);
}

// Whether the module is an embedding indexed by token id, and not by position.
inline bool is_indexed_by_token(const Module& module, const ModuleTable& model) {
  return module.kind == Module::Kind::kEmbedding && !module.is_positional &&
         is_in_decoder(module, model);
}

}  // namespace graft
