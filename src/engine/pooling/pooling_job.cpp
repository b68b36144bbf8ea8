#include "engine/pooling/pooling_job.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "base/repeatable_math.h"
#include "pooling/plan.h"

namespace graft {
namespace {

std::string remedy_for(Task task, const PoolingPlan& plan, bool has_adapter) {
  if (task == Task::kGenerate) return "Ask it for one of those instead.";
  if (is_embedding(task)) {
    return has_adapter && !plan.has(Task::kGenerate)
               ? "Name an adapter with no classification head."
               : "Serve the model with --convert embed.";
  }
  return "That needs a classification head: serve a classifier, or name an adapter that PEFT saved "
         "with a score head (SEQ_CLS or TOKEN_CLS).";
}

void check_dimensions(int dimensions, Task task, const PoolingPlan& plan) {
  const auto refuse = [&](std::string_view cause) {
    throw RequestError(fmt::format("dimensions is {}, but {}", dimensions, cause));
  };
  if (!is_embedding(task)) refuse("only embeddings have them. Leave it out.");
  if (!plan.takes_dimensions)
    refuse("this model's config sets is_matryoshka to false. Leave it out.");
  const PoolingInfo& info = plan.info;
  const int size = task == Task::kEmbed ? info.embedding_size : info.token_embedding_size;
  if (dimensions < 1 || dimensions > size) {
    refuse(fmt::format("this model's embeddings have {0} values. Ask for 1 to {0}.", size));
  }
  const std::vector<int>& trained = info.matryoshka_dimensions;
  if (!trained.empty() && std::ranges::count(trained, dimensions) == 0) {
    refuse(fmt::format("this model was trained for {}. Ask for one of those.",
                       fmt::join(trained, ", ")));
  }
}

void check_token_types(const Request& request, int num_types) {
  const std::vector<int>& types = request.token_type_ids;
  if (!types.empty() && types.size() != request.prompt_token_ids.size()) {
    throw RequestError(
        fmt::format("token_type_ids has {} entries for {} tokens. Give one for each, or none.",
                    types.size(), request.prompt_token_ids.size()));
  }
  for (const int type : types) {
    if (num_types == 0 || (type >= 0 && type < num_types)) continue;
    throw RequestError(
        fmt::format("token_type_ids holds {}, but the model's types run from 0 to {}. Use this "
                    "model's tokenizer.",
                    type, num_types - 1));
  }
}

void check_pooling_request(const Request& request, const PoolingPlan& plan) {
  if (request.is_constrained) {
    throw RequestError("is_constrained is only for requests that generate. Leave it unset.");
  }
  if (plan.basis.is_bidirectional && !request.images.empty()) {
    throw RequestError(
        "images need a causal model, and this one is bidirectional. Send text alone.");
  }
  if (const auto dimensions = request.pooling.dimensions)
    check_dimensions(*dimensions, task_of(request), plan);
  check_token_types(request, plan.basis.num_token_types);
  const int skipped = request.pooling.num_skipped_tokens;
  if (skipped < 0 || skipped >= std::ssize(request.prompt_token_ids)) {
    throw RequestError(
        fmt::format("num_skipped_tokens is {}, but must leave some of the input's {} tokens. Give "
                    "a longer input.",
                    skipped, request.prompt_token_ids.size()));
  }
}

TokenRange find_pooled_tokens(const Request& request, const PoolingPlan& plan,
                              std::optional<TokenId> pad_token_id) {
  const std::vector<TokenId>& prompt = request.prompt_token_ids;
  TokenRange all{request.pooling.num_skipped_tokens, static_cast<int>(prompt.size())};
  if (is_by_token(task_of(request)) || plan.modes.size() > 1) return all;
  if (plan.modes.front() == PoolingMode::kFirst) return {all.begin, all.begin + 1};
  if (plan.modes.front() != PoolingMode::kLast) return all;
  // transformers' classifiers read the last token that is not padding.
  while (plan.uses_family_head && all.end > all.begin + 1 && prompt[all.end - 1] == pad_token_id)
    --all.end;
  return {all.end - 1, all.end};
}

// Keeps column_at(i) of each row, for i < count.
template <class ColumnAt>
void keep_columns(Output& output, int count, const ColumnAt& column_at) {
  const std::size_t num_rows = output.values.size() / output.num_values_per_row;
  std::vector<float> kept;
  kept.reserve(num_rows * count);
  for (std::size_t row = 0; row < num_rows; ++row) {
    for (int i = 0; i < count; ++i)
      kept.push_back(output.values[row * output.num_values_per_row + column_at(i)]);
  }
  output.values = std::move(kept);
  output.num_values_per_row = count;
}

void keep_leading_columns(Output& output, int count) {
  if (count < output.num_values_per_row) keep_columns(output, count, [](int i) { return i; });
}

template <class Change>
void change_each_row(Output& output, const Change& change) {
  for (std::span<float> rest = output.values; !rest.empty();
       rest = rest.subspan(output.num_values_per_row)) {
    change(rest.first(output.num_values_per_row));
  }
}

void scale_to_unit_length(std::span<float> row) {
  double squares = 0;
  for (const float value : row) squares += double{value} * value;
  const double factor = 1 / std::max(std::sqrt(squares), 1e-12);
  for (float& value : row) value = static_cast<float>(value * factor);
}

void apply_softmax(std::span<float> row) {
  const double largest = std::ranges::max(row);
  double total = 0;
  for (const float logit : row) total += repeatable::exp(logit - largest);
  for (float& value : row) value = static_cast<float>(repeatable::exp(value - largest) / total);
}

void apply_sigmoid(std::span<float> row) {
  for (float& value : row) value = static_cast<float>(1 / (1 + repeatable::exp(-double{value})));
}

void finish_embeddings(const PoolingJob& job, Output& output) {
  const PoolingPlan& plan = *job.plan;
  if (const auto count = job.params.dimensions ? job.params.dimensions : plan.default_dimensions) {
    keep_leading_columns(output, *count);
  }
  if (job.params.use_activation.value_or(plan.info.normalizes))
    change_each_row(output, scale_to_unit_length);
  if (job.task == Task::kEmbed) keep_leading_columns(output, plan.info.embedding_size);
}

void finish_labels(const PoolingJob& job, Output& output) {
  const PoolingPlan& plan = *job.plan;
  for (float& logit : output.values) logit = (logit - plan.logit_mean) / plan.logit_sigma;
  if (job.task == Task::kClassify) {
    output.label_logits = output.values;
  } else if (const std::vector<int>& kept = plan.kept_columns; !kept.empty()) {
    keep_columns(output, static_cast<int>(kept.size()), [&](int i) { return kept[i]; });
  }
  if (!job.params.use_activation.value_or(plan.activates)) return;
  if (plan.info.activation == "softmax") change_each_row(output, apply_softmax);
  if (plan.info.activation == "sigmoid") change_each_row(output, apply_sigmoid);
}

}  // namespace

bool PoolingJob::add(PooledPart& part) {
  if (part.is_first || values.empty()) {
    values = std::move(part.values);
  } else {
    values.insert(values.end(), part.values.begin(), part.values.end());
  }
  return part.is_last;
}

void PoolingJob::finish(Output& output) {
  const auto num_labels = static_cast<int>(plan->info.labels.size());
  output.num_values_per_row = task == Task::kEmbed        ? static_cast<int>(values.size())
                              : task == Task::kTokenEmbed ? plan->info.token_embedding_size
                                                          : num_labels;
  output.values = std::move(values);
  (is_embedding(task) ? finish_embeddings : finish_labels)(*this, output);
}

void check_task(const Request& request, const PoolingPlan& plan) {
  const Task task = task_of(request);
  if (plan.has(task)) return;
  std::vector<std::string_view> names(plan.tasks.size());
  std::ranges::transform(plan.tasks, names.begin(), [](Task each) { return name_of(each); });
  throw RequestError(fmt::format("task is {0}, but this {1} cannot {0}; its tasks are: {2}. {3}",
                                 name_of(task), request.adapter ? "adapter" : "model",
                                 names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")),
                                 remedy_for(task, plan, request.adapter != nullptr)));
}

PoolingJob make_pooling_job(Request& request, const PoolingPlan& plan,
                            std::optional<TokenId> pad_token_id) {
  check_pooling_request(request, plan);
  PoolingJob job{.task = task_of(request),
                 .plan = &plan,
                 .params = request.pooling,
                 .pooled = find_pooled_tokens(request, plan, pad_token_id)};
  if (plan.basis.num_token_types > 0) job.token_types = std::move(request.token_type_ids);
  if (!plan.basis.is_bidirectional) request.prompt_token_ids.resize(job.pooled.end);
  return job;
}

}  // namespace graft
