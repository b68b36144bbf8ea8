#pragma once

#include <string>

#include "engine/pooling/purpose.h"
#include "models/model.h"
#include "pooling/plan.h"

namespace graft {

// What the plan of a model that has just been built is made from.
struct PlanSources {
  const EngineOptions& options;
  const Config& config;
  const SideConfigs& side_configs;
  const std::optional<SentenceFiles>& sentence_files;
  Purpose purpose = Purpose::kGenerate;
  bool loads_weights = true;
};

// Declares the layers of the model's classification heads, and returns what requests with no
// adapter can do. Throws CheckpointError or OptionError.
PoolingPlan plan_model(const PlanSources& sources, const Model& model, ModuleTable& modules);

// A sentence for the log, about a model that does not generate.
std::string describe_plan(const PoolingPlan& plan);

}  // namespace graft
