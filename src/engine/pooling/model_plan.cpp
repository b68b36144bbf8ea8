#include "engine/pooling/model_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/config_sizes.h"
#include "pooling/labels.h"
#include "pooling/pooler_config.h"
#include "pooling/sentence_plan.h"

namespace graft {
namespace {

// <extra_0>, which ends each step of the reasoning that Qwen's process reward models score.
constexpr TokenId kQwenStepTag = 151651;

// The shape of a packed weight does not show the number of labels.
int count_stored_labels(const Ledger& ledger, const std::string& name, const Config& config) {
  const StoredTensor* weight = ledger.find(name + ".weight");
  const bool is_plain =
      weight != nullptr && is_plain_float(weight->dtype) && weight->shape.size() == 2;
  if (is_plain && weight->shape[0] >= 1 && weight->shape[0] <= kMaxWidth) {
    return static_cast<int>(weight->shape[0]);
  }
  const StoredTensor* bias = ledger.find(name + ".bias");
  if (bias != nullptr && bias->num_elements() >= 1 && bias->num_elements() <= kMaxWidth) {
    return static_cast<int>(bias->num_elements());
  }
  return ledger.has_module(name) ? count_labels(config).value_or(2) : 2;
}

std::vector<const Module*> declare_classifier(const HeadSpec& spec, const PlanSources& sources,
                                              ModuleTable& modules) {
  const int width = modules.token_embedding().cols;
  std::vector<const Module*> layers;
  for (const HeadLayerSpec& layer : spec) {
    const Module* shared = modules.find(layer.name);
    const bool has_labels = &layer == &spec.back();
    const int rows = has_labels && shared == nullptr
                         ? count_stored_labels(modules.ledger(), layer.name, sources.config)
                         : width;
    layers.push_back(shared != nullptr ? shared
                                       : &modules.add_classifier_layer(layer.name, rows, width,
                                                                       layer.has_bias, has_labels));
  }
  return layers;
}

PoolingBasis declare_basis(const PlanSources& sources, const Model& model, ModuleTable& modules) {
  const ClassifierSpecs specs = model.classifiers();
  return {.hidden_size = modules.token_embedding().cols,
          .is_bidirectional = model.is_bidirectional(),
          .num_token_types = model.num_token_types(),
          .num_logits = modules.head().is_absent() ? 0 : model.vocab_size(),
          .classifier_mode = specs.mode,
          .sequence_head = declare_classifier(specs.of_sequence, sources, modules),
          .token_head = declare_classifier(specs.of_tokens, sources, modules)};
}

PoolingPlan plan_stored_head(const PoolingBasis& basis, Task task, const Config& config,
                             const Ledger& ledger) {
  for (const Module* module : basis.head_for(task)) {
    if (!module->is_absent()) continue;
    ledger.fail_missing(
        module->name + ".weight",
        "The classification head needs it. Check 'architectures' in config.json, or "
        "serve embeddings with --convert embed.");
  }
  const int count = basis.head_for(task).back()->rows;
  return classifier_plan(basis, task, read_labels(config, count).value_or(numbered_labels(count)));
}

// As in vLLM, a reward model gives every token's score first of all.
PoolingPlan plan_reward(const PoolingBasis& basis, Purpose purpose, const Config& config,
                        const Ledger& ledger) {
  PoolingPlan plan = plan_stored_head(basis, Task::kClassify, config, ledger);
  std::ranges::reverse(plan.tasks);
  if (purpose == Purpose::kReward) {
    plan.activates = false;
  } else {
    plan.step_tag_id = kQwenStepTag;
  }
  return plan;
}

PoolingPlan plan_purpose(const PlanSources& sources, const PoolingBasis& basis,
                         const ModuleTable& modules) {
  const Config& config = sources.config;
  switch (sources.purpose) {
    case Purpose::kGenerate:
      if (basis.num_logits > 0) return generation_plan(basis);
      if (sources.options.runner != "generate") return embedding_plan(basis);
      throw OptionError(
          "--runner is generate, but this model is bidirectional, and cannot generate. Leave the "
          "flag out.");
    case Purpose::kEmbed:
      return embedding_plan(basis);
    case Purpose::kSentenceModules:
      return plan_sentence_modules(basis, sources.sentence_files.value(),
                                   sources.loads_weights ? &modules.backend() : nullptr);
    case Purpose::kLabelTokens:
      return read_label_token_plan(basis, config, sources.side_configs);
    case Purpose::kClassify:
      return plan_stored_head(basis, Task::kClassify, config, modules.ledger());
    case Purpose::kClassifyTokens:
      return plan_stored_head(basis, Task::kTokenClassify, config, modules.ledger());
    case Purpose::kReward:
    case Purpose::kProcessReward:
      return plan_reward(basis, sources.purpose, config, modules.ledger());
    case Purpose::kAdaptersClassify:
      break;
  }
  PoolingPlan plan = generation_plan(basis);
  plan.tasks.clear();
  return plan;
}

// Ignoring a head would hide that 'architectures' is wrong.
void refuse_stored_heads(const PoolingBasis& basis, const Ledger& ledger) {
  const Module& labels = *basis.sequence_head.back();
  if (labels.is_absent()) return;
  ledger.with_prefix(labels.name + ".")
      .front()
      ->fail(
          "is a classification head, but config.json describes a model that generates. Correct "
          "'architectures' there, or add --convert classify.",
          Fault::kExtraTensor);
}

}  // namespace

PoolingPlan plan_model(const PlanSources& sources, const Model& model, ModuleTable& modules) {
  const PoolingBasis basis = declare_basis(sources, model, modules);
  PoolingPlan plan = plan_purpose(sources, basis, modules);
  if (plan.has(Task::kGenerate)) {
    refuse_stored_heads(basis, modules.ledger());
  } else {
    if (!sources.options.speculative_config.empty()) {
      throw OptionError(
          "--speculative-config is set, but this model does not generate. Leave it out.");
    }
    if (!plan.info.labels.empty()) {
      plan.info.activation = read_label_activation(sources.config).value_or(plan.info.activation);
    }
    apply_matryoshka(sources.config, plan);
    if (sources.sentence_files) apply_sentence_settings(*sources.sentence_files, plan);
    const auto made = sources.side_configs.made.find(kMadePoolerConfig);
    if (made != sources.side_configs.made.end()) apply_pooler_config(made->second, plan);
  }
  apply_pooler_option(sources.options.pooler_config, plan);
  return plan;
}

std::string describe_plan(const PoolingPlan& plan) {
  if (plan.tasks.empty())
    return "The model has no classification head, so only adapters with one can classify.";
  const PoolingInfo& info = plan.info;
  if (plan.has(Task::kEmbed)) {
    return fmt::format(
        "Embeddings have {} values, from {} pooling{}, and are {}normalized.",
        plan.default_dimensions.value_or(info.embedding_size), fmt::join(info.modes, " and "),
        plan.dense.empty() ? "" : " and dense layers", info.normalizes ? "" : "not ");
  }
  return fmt::format("The model scores {} label{} for each {}, with {} as the activation.",
                     info.labels.size(), info.labels.size() == 1 ? "" : "s",
                     is_by_token(plan.tasks.front()) ? "token" : "input",
                     plan.activates ? info.activation : "identity");
}

}  // namespace graft
