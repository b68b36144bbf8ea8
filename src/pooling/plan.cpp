#include "pooling/plan.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace graft {
namespace {

PoolingPlan plan_of_tasks(const PoolingBasis& basis, std::vector<Task> tasks) {
  return {.basis = basis,
          .tasks = std::move(tasks),
          .info = {.is_bidirectional = basis.is_bidirectional,
                   .num_token_types = basis.num_token_types}};
}

}  // namespace

bool PoolingPlan::has(Task task) const { return std::ranges::count(tasks, task) > 0; }

Digest PoolingPlan::digest() const {
  const auto bytes_of = [](const auto& list) { return std::as_bytes(std::span(list)); };
  const LabelTokens tokens = label_tokens.value_or(LabelTokens());
  return dense_digest.with_bytes(bytes_of(tasks))
      .with_bytes(bytes_of(modes))
      .with_bytes(bytes_of(tokens.ids))
      .with_value(tokens.baseline.value_or(-1))
      .with_value(info.embedding_size)
      .with_value(info.normalizes)
      .with_text(info.activation);
}

void PoolingPlan::set_modes(std::vector<PoolingMode> chosen) {
  modes = std::move(chosen);
  info.modes.clear();
  for (const PoolingMode mode : modes) {
    info.modes.emplace_back(kPoolingModeNames[static_cast<int>(mode)]);
  }
}

void PoolingPlan::set_labels(std::vector<std::string> labels) {
  info.activation = labels.size() == 1 ? "sigmoid" : "softmax";
  info.labels = std::move(labels);
}

std::string_view name_of(Task task) {
  constexpr std::array kNames = {"generate", "embed", "classify", "token_embed", "token_classify"};
  const auto index = static_cast<std::size_t>(task);
  return index < kNames.size() ? kNames[index] : "unknown";
}

PoolingPlan generation_plan(const PoolingBasis& basis) {
  return plan_of_tasks(basis, {Task::kGenerate});
}

PoolingPlan embedding_plan(const PoolingBasis& basis) {
  PoolingPlan plan = plan_of_tasks(basis, {Task::kEmbed, Task::kTokenEmbed});
  const bool is_decoder = basis.classifier_mode == PoolingMode::kLast;
  plan.set_modes({is_decoder ? PoolingMode::kLast : PoolingMode::kFirst});
  plan.info.embedding_size = plan.info.token_embedding_size = basis.hidden_size;
  plan.info.normalizes = true;
  return plan;
}

PoolingPlan classifier_plan(const PoolingBasis& basis, Task task, std::vector<std::string> labels) {
  PoolingPlan plan = plan_of_tasks(basis, {task});
  if (task == Task::kClassify && basis.sequence_head == basis.token_head) {
    plan.tasks.push_back(Task::kTokenClassify);
  }
  plan.uses_family_head = true;
  plan.set_modes({basis.classifier_mode});
  plan.set_labels(std::move(labels));
  return plan;
}

PoolingPlan label_token_plan(const PoolingBasis& basis, LabelTokens tokens,
                             std::vector<std::string> labels) {
  PoolingPlan plan = plan_of_tasks(basis, {Task::kClassify});
  plan.label_tokens = std::move(tokens);
  plan.set_modes({PoolingMode::kLast});
  plan.set_labels(std::move(labels));
  return plan;
}

}  // namespace graft
