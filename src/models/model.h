#pragma once

#include <memory>
#include <string>

#include "cache/kv_cache.h"
#include "checkpoint/config.h"
#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

// A composition of layers. It holds no state: that is in the step's cache.
class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  [[nodiscard]] virtual int vocab_size() const = 0;
  [[nodiscard]] virtual int max_positions() const = 0;

  // Runs the step's tokens, and returns the final hidden state of its wanted rows.
  [[nodiscard]] virtual Tensor forward(const Step& step) const = 0;
  // The rows' adapters must agree on the number of outputs: tokens, or a classifier's labels.
  [[nodiscard]] virtual Tensor logits(const Rows& rows, Tensor hidden) const = 0;
};

// What a family builds its model from, and declares its modules and caches to.
struct ModelParts {
  const Config& config;
  ModuleTable& modules;
  CachePlan& cache_plan;
};

using ModelFactory = std::unique_ptr<Model> (*)(const ModelParts& parts);

// The family that the config's model_type names. Throws CheckpointError if graft has none.
ModelFactory find_family(const Config& config);

}  // namespace graft
