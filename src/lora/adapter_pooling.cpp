#include "lora/adapter_pooling.h"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/module_names.h"
#include "pooling/labels.h"
#include "pooling/sentence_plan.h"

namespace graft {
namespace {

// The kind of head that the adapter was trained with, if it has one.
Task trained_task(const ModuleTable& model, const PeftConfig& config) {
  const std::string type = config.text_of("task_type");
  if (type == "SEQ_CLS") return Task::kClassify;
  const std::vector<Task>& own = model.pooling()->tasks;
  const bool tags_tokens = !own.empty() && own.front() == Task::kTokenClassify;
  return type == "TOKEN_CLS" || tags_tokens ? Task::kTokenClassify : Task::kClassify;
}

const ModuleChange* find_change(const PeftAdapter& adapter, const Module& module) {
  const auto found = adapter.changes.find(module.id);
  return found == adapter.changes.end() ? nullptr : &found->second;
}

bool brings_weight(const PeftAdapter& adapter, const Module& module) {
  const ModuleChange* change = find_change(adapter, module);
  return change != nullptr && change->weight;
}

PoolingPlan plan_own_head(const PeftAdapter& adapter, const ModuleTable& model) {
  const PoolingPlan& base = *model.pooling();
  const Task task = trained_task(model, adapter.config);
  const int count = find_change(adapter, *base.basis.head_for(task).back())->rows();
  // An adapter that goes on training a classifier keeps its labels.
  const bool is_alike =
      base.uses_family_head && base.has(task) && std::ssize(base.info.labels) == count;
  PoolingPlan plan =
      is_alike ? base : classifier_plan(base.basis, task, std::vector<std::string>(count));
  std::ranges::stable_partition(plan.tasks, [&](Task each) { return each == task; });
  // PEFT saves no labels. They are known if the model's config was saved too, or added by hand.
  for (const auto& config : {std::optional(adapter.config.fields()), adapter.model_config}) {
    if (!config) continue;
    if (auto labels = read_labels(*config, count)) plan.info.labels = *std::move(labels);
    plan.info.activation = read_label_activation(*config).value_or(plan.info.activation);
  }
  return plan;
}

PoolingPlan plan_own_modules(const SentenceFiles& files, const ModuleTable& model) {
  const PoolingPlan& base = *model.pooling();
  PoolingPlan plan = plan_sentence_modules(base.basis, files, &model.backend());
  plan.takes_dimensions = base.takes_dimensions;
  plan.info.matryoshka_dimensions = base.info.matryoshka_dimensions;
  if (plan.dense_digest == base.dense_digest) plan.dense = base.dense;
  return plan;
}

void check_label_tokens(const PeftAdapter& adapter, const ModuleTable& model,
                        const LabelTokens& tokens) {
  const ModuleChange& head = adapter.changes.at(model.head().id);
  const TokenId last = std::max(std::ranges::max(tokens.ids), tokens.baseline.value_or(0));
  if (last < head.rows()) return;
  head.weight.value().fail(
      fmt::format("lacks the token {}, whose logit is the score. Check that the adapter was "
                  "trained on this model.",
                  last));
}

}  // namespace

const Module* find_adapted_module(const ModuleTable& model, const PeftConfig& config,
                                  std::string_view name) {
  if (const Module* own = model.find(name)) return own;
  const std::string common = common_name(name);
  if (common != "score" && common != "classifier") return nullptr;
  const auto& head = model.pooling()->basis.head_for(trained_task(model, config));
  return head.size() == 1 ? head.front() : nullptr;
}

void drop_idle_head_layers(PeftAdapter& adapter, const ModuleTable& model) {
  const auto& head = model.pooling()->basis.head_for(trained_task(model, adapter.config));
  std::erase_if(adapter.changes, [&](const auto& entry) {
    const Module& module = *entry.second.module;
    const bool is_run = adapter.is_classifier && std::ranges::count(head, &module) > 0;
    if (!module.is_absent() || module.has_labels || is_run) return false;
    for (const StoredTensor* tensor : entry.second.tensors()) adapter.as_stored.push_back(*tensor);
    adapter.warnings.push_back(
        fmt::format("{}: its tensors for '{}' have no effect, because that layer is not run.",
                    adapter.file->name(), module.name));
    return true;
  });
}

void check_head(const PeftAdapter& adapter, const ModuleTable& model) {
  const PoolingBasis& basis = model.pooling()->basis;
  const Task task = trained_task(model, adapter.config);
  const std::vector<const Module*>& head = basis.head_for(task);
  for (const auto& [id, change] : adapter.changes) {
    if (!change.module->has_labels || !change.weight || change.module == head.back()) continue;
    change.weight->fail(
        "is a head of another kind than 'task_type' in the config says. Set that to SEQ_CLS or "
        "TOKEN_CLS, as in training.");
  }
  if (!adapter.is_classifier) return;
  const ModuleChange& labels = adapter.changes.at(head.back()->id);
  if (labels.module->bias && !labels.bias && labels.rows() != labels.module->rows) {
    labels.weight->fail("comes without its bias. Save the adapter again.", Fault::kMissingTensor);
  }
  for (const Module* module : head) {
    if (!module->is_absent() || brings_weight(adapter, *module)) continue;
    labels.weight->fail(
        fmt::format("reads the outputs of '{}', which neither the adapter nor the model has, so "
                    "training gave it random values that are lost. Train again with that layer in "
                    "modules_to_save.",
                    module->name),
        Fault::kMissingTensor);
  }
}

std::shared_ptr<const PoolingPlan> plan_adapter(const PeftAdapter& adapter,
                                                const ModuleTable& model) {
  const auto& files = adapter.sentence_files;
  std::shared_ptr<const PoolingPlan> plan = model.pooling();
  if (files || adapter.is_classifier) {
    PoolingPlan own = files && !files->modules.empty() ? plan_own_modules(*files, model)
                      : adapter.is_classifier          ? plan_own_head(adapter, model)
                                                       : *plan;
    if (files) apply_sentence_settings(*files, own);
    plan = std::make_shared<const PoolingPlan>(std::move(own));
  }
  if (plan->label_tokens) check_label_tokens(adapter, model, *plan->label_tokens);
  return plan;
}

}  // namespace graft
