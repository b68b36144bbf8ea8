#include "pooling/pooler_config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"
#include "checkpoint/config_sizes.h"

namespace graft {
namespace {

// The last four are older spellings.
constexpr auto kPoolerKeys = std::to_array<std::string_view>(
    {"task", "pooling_type", "seq_pooling_type", "tok_pooling_type", "use_activation", "dimensions",
     "logit_mean", "logit_sigma", "step_tag_id", "returned_token_ids", "normalize", "softmax",
     "activation", "logit_bias"});

void check_pooler_keys(const Config& config) {
  for (const std::string& key : config.keys()) {
    const bool changes_nothing = config.is_blank(key) || key == "enable_flash_late_interaction";
    if (changes_nothing || std::ranges::count(kPoolerKeys, key) > 0) continue;
    config.fail(key, fmt::format("is not supported. Use any of {}.", fmt::join(kPoolerKeys, ", ")));
  }
}

void put_first(const Config& config, const char* key, std::string_view task, PoolingPlan& plan) {
  const auto found = std::ranges::find(plan.tasks, task, [](Task each) { return name_of(each); });
  if (found == plan.tasks.end()) {
    config.fail(key, fmt::format("asks for the task '{}', which this model lacks. Leave it out, or "
                                 "change --convert.",
                                 printable(task)));
  }
  std::rotate(plan.tasks.begin(), found, found + 1);
}

void apply_pooling_type(const Config& config, const char* key, PoolingPlan& plan) {
  const auto given = config.find<std::string>(key);
  if (!given) return;
  const std::string type = to_lower(*given);
  if (type == "all" || type == "step") {
    if (type == "all") plan.step_tag_id.reset();
    if (std::string_view(key) != "pooling_type") return;
    return put_first(config, key, plan.has(Task::kEmbed) ? "token_embed" : "token_classify", plan);
  }
  const auto* found = std::ranges::find(kPoolingModeNames, type == "last" ? "lasttoken" : type);
  if (found == kPoolingModeNames.end()) {
    config.fail(key,
                fmt::format("is '{}'. Use CLS, LAST, MEAN, MAX, ALL or STEP.", printable(*given)));
  }
  if (plan.modes.size() > 1 && !plan.dense.empty()) {
    config.fail(key, "names one mode, but the model's Dense layer takes several. Leave it out.");
  }
  if (plan.has(Task::kEmbed) && plan.dense.empty())
    plan.info.embedding_size = plan.basis.hidden_size;
  plan.set_modes({static_cast<PoolingMode>(found - kPoolingModeNames.begin())});
}

void apply_label_scaling(const Config& config, PoolingPlan& plan) {
  const double mean =
      config.find<double>("logit_mean").value_or(config.find<double>("logit_bias").value_or(0));
  const double sigma = config.find<double>("logit_sigma").value_or(1);
  if (!(std::abs(mean) < 1e30)) config.fail("logit_mean", "is too large. Correct it.");
  if (!(std::abs(sigma) > 1e-30 && std::abs(sigma) < 1e30)) {
    config.fail("logit_sigma", "is 0 or too large to divide by. Correct it.");
  }
  plan.logit_mean = static_cast<float>(mean);
  plan.logit_sigma = static_cast<float>(sigma);
}

void apply_kept_columns(const Config& config, PoolingPlan& plan) {
  constexpr const char* kKey = "returned_token_ids";
  plan.kept_columns = config.find<std::vector<int>>(kKey).value_or(std::vector<int>());
  const auto width = plan.has(Task::kEmbed) ? 0 : static_cast<int>(plan.info.labels.size());
  for (const int column : plan.kept_columns) {
    if (column >= 0 && column < width) continue;
    config.fail(kKey, fmt::format("has {}, but it picks among the model's {} labels. Correct it.",
                                  column, width));
  }
}

}  // namespace

void apply_matryoshka(const Config& config, PoolingPlan& plan) {
  plan.info.matryoshka_dimensions =
      config.find<std::vector<int>>("matryoshka_dimensions").value_or(std::vector<int>());
  plan.takes_dimensions =
      !plan.info.matryoshka_dimensions.empty() || config.find<bool>("is_matryoshka").value_or(true);
}

void apply_pooler_config(const Config& config, PoolingPlan& plan) {
  check_pooler_keys(config);
  for (const char* key : {"pooling_type", "seq_pooling_type", "tok_pooling_type"}) {
    apply_pooling_type(config, key, plan);
  }
  if (const auto task = config.find<std::string>("task")) put_first(config, "task", *task, plan);
  const bool embeds = plan.has(Task::kEmbed);
  for (const char* key : {embeds ? "normalize" : "softmax", "activation", "use_activation"}) {
    if (const auto is_on = config.find<bool>(key))
      (embeds ? plan.info.normalizes : plan.activates) = *is_on;
  }
  if (config.has("dimensions")) {
    if (!embeds)
      config.fail("dimensions", "is for embeddings, but this model classifies. Leave it out.");
    plan.default_dimensions =
        read_size(config, "dimensions", std::nullopt, plan.info.embedding_size);
  }
  if (const auto tag = config.find<int>("step_tag_id")) plan.step_tag_id = tag;
  apply_label_scaling(config, plan);
  apply_kept_columns(config, plan);
}

void apply_pooler_option(std::string_view text, PoolingPlan& plan) try {
  if (text.empty()) return;
  const Config config = Config::parse(text, "--pooler-config");
  if (config.keys().empty()) return;
  if (plan.has(Task::kGenerate)) {
    throw OptionError(
        "--pooler-config is set, but this model is served to generate. Add --runner pooling, or "
        "leave it out.");
  }
  apply_pooler_config(config, plan);
} catch (const CheckpointError& error) {
  throw OptionError(error.what());
}

}  // namespace graft
