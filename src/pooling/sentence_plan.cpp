#include "pooling/sentence_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/text.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/ledger.h"
#include "checkpoint/module_names.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "pooling/labels.h"

namespace graft {
namespace {

constexpr std::string_view kEmbeddingFeature = "sentence_embedding";

std::vector<PoolingMode> read_modes(const Config& config) {
  std::vector<PoolingMode> modes;
  if (const auto names = config.find<std::vector<std::string>>("pooling_mode")) {
    for (const std::string& name : *names) {
      const auto* found = std::ranges::find(kPoolingModeNames, name);
      if (found == kPoolingModeNames.end() || names->size() > kPoolingModeNames.size()) {
        config.fail("pooling_mode",
                    fmt::format("has '{}', where some of {} are expected. Correct it.",
                                printable(name), fmt::join(kPoolingModeNames, ", ")));
      }
      modes.push_back(static_cast<PoolingMode>(found - kPoolingModeNames.begin()));
    }
    if (modes.empty()) config.fail("pooling_mode", "is empty. Name a mode, such as mean.");
    return modes;
  }
  // Older versions have a switch for each mode, here in PoolingMode's order.
  constexpr std::array kSwitches = {
      "pooling_mode_cls_token",           "pooling_mode_max_tokens",
      "pooling_mode_mean_tokens",         "pooling_mode_mean_sqrt_len_tokens",
      "pooling_mode_weightedmean_tokens", "pooling_mode_lasttoken"};
  for (std::size_t i = 0; i < kSwitches.size(); ++i) {
    if (config.find<bool>(kSwitches[i]).value_or(false))
      modes.push_back(static_cast<PoolingMode>(i));
  }
  if (modes.empty()) modes.push_back(PoolingMode::kMean);
  return modes;
}

// Without its weights.
DenseLayer read_dense_form(const Config& config) {
  constexpr const char* kKey = "activation_function";
  constexpr std::array<std::pair<std::string_view, Activation>, 6> kClasses = {
      {{"Identity", Activation::kIdentity},
       {"Tanh", Activation::kTanh},
       {"ReLU", Activation::kRelu},
       {"GELU", Activation::kGelu},
       {"SiLU", Activation::kSilu},
       {"Sigmoid", Activation::kSigmoid}}};
  const auto path = config.find<std::string>(kKey).value_or("torch.nn.Tanh");
  for (const auto& [name, activation] : kClasses) {
    if (path.starts_with("torch.nn.") && leaf_of(path) == name) {
      return {.activation = activation,
              .is_residual = config.find<bool>("use_residual").value_or(false)};
    }
  }
  config.fail(
      kKey,
      fmt::format("is '{}', but graft runs only torch.nn's Identity, Tanh, ReLU, GELU, SiLU "
                  "and Sigmoid. Run this model with sentence-transformers.",
                  printable(path)),
      Fault::kUnsupported);
}

// The name under which a module passes its result on. It must work on the pooled vector.
std::string read_output_name(const Config& config, bool may_give_scores) {
  const auto read = [&](const char* key, bool may_be_scores) {
    auto name = config.find<std::string>(key).value_or(std::string(kEmbeddingFeature));
    if (name == kEmbeddingFeature || (may_be_scores && name == "scores")) return name;
    config.fail(key,
                fmt::format("is '{}', but graft runs this module only on the {}. Run this model "
                            "with sentence-transformers.",
                            printable(name), kEmbeddingFeature),
                Fault::kUnsupported);
  };
  read("module_input_name", false);
  return read("module_output_name", may_give_scores);
}

std::vector<StoredTensor> read_dense_tensors(const std::filesystem::path& folder) {
  std::error_code error;
  if (!exists(folder / "model.safetensors", error) && exists(folder / "pytorch_model.bin", error)) {
    return read_torch_file(FileBytes::read(folder / "pytorch_model.bin"));
  }
  return read_safetensors(FileBytes::read(folder / "model.safetensors"));
}

// Returns the number of outputs.
int add_dense(const SentenceModule& module, int inputs, const Backend* backend, PoolingPlan& plan) {
  const Config& config = module.config;
  if (const int stated = config.require<int>("in_features"); stated != inputs) {
    config.fail("in_features",
                fmt::format("is {}, but the module before gives {} values. Check that these files "
                            "belong to this model.",
                            stated, inputs),
                Fault::kConfigMismatch);
  }
  const int outputs = read_size(config, "out_features", std::nullopt, kMaxWidth);
  DenseLayer& layer = plan.dense.emplace_back(read_dense_form(config));
  if (backend == nullptr) return outputs;

  Ledger ledger(module.folder.string(), read_dense_tensors(module.folder));
  plan.dense_digest = plan.dense_digest.with_value(layer.activation).with_value(layer.is_residual);
  const auto take = [&](const char* name, const Shape& shape) -> const StoredTensor& {
    const StoredTensor& tensor = ledger.take(name);
    tensor.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
    tensor.require_shape(shape);
    tensor.require_finite();
    plan.dense_digest = plan.dense_digest.with_value(tensor.dtype).with_bytes(tensor.bytes);
    return tensor;
  };
  const auto take_weight = [&](const char* name) {
    auto weight =
        backend->make_weight(dense_weight(take(name, {outputs, inputs})), WeightUse::kLayer);
    plan.dense_bytes += weight->size_bytes();
    return weight;
  };
  layer.weight = take_weight("linear.weight");
  if (layer.is_residual && outputs != inputs) layer.shortcut = take_weight("residual.weight");
  if (config.find<bool>("bias").value_or(true)) {
    layer.bias = backend->make_vector(take("linear.bias", {outputs}).to_floats());
  }
  ledger.require_all_used("Check that config.json belongs to these weights.");
  return outputs;
}

PoolingPlan plan_logit_score(const PoolingBasis& basis, const Config& config) {
  const auto read = [&](const char* key) {
    return checked_label_token(config, key, config.require<int>(key), basis.num_logits);
  };
  LabelTokens tokens{{read("true_token_id")}};
  if (config.has("false_token_id")) tokens.baseline = read("false_token_id");
  return label_token_plan(basis, std::move(tokens), numbered_labels(1));
}

[[noreturn]] void refuse_order(const SentenceFiles& files, const SentenceModule& module) {
  throw CheckpointError(
      Fault::kUnsupported, files.list_name,
      fmt::format(
          "{}: graft does not run the module '{}' at its place. After the Transformer it "
          "runs Pooling, any Dense layers and then Normalize, or LogitScore alone. Run this "
          "model with sentence-transformers.",
          files.list_name, printable(module.folder.filename().string())));
}

}  // namespace

PoolingPlan plan_sentence_modules(const PoolingBasis& basis, const SentenceFiles& files,
                                  const Backend* backend) {
  using Kind = SentenceModule::Kind;
  const SentenceModule& first = files.modules.front();
  if (first.kind == Kind::kLogitScore && files.modules.size() == 1) {
    return plan_logit_score(basis, first.config);
  }
  if (first.kind != Kind::kPooling) refuse_order(files, first);

  PoolingPlan plan = embedding_plan(basis);
  plan.set_modes(read_modes(first.config));
  plan.info.includes_prompt = first.config.find<bool>("include_prompt").value_or(true);
  plan.info.normalizes = false;
  int width = basis.hidden_size * static_cast<int>(plan.modes.size());
  bool gives_scores = false;
  for (const SentenceModule& module : std::span(files.modules).subspan(1)) {
    const bool is_dense = module.kind == Kind::kDense;
    if (gives_scores || plan.info.normalizes || (!is_dense && module.kind != Kind::kNormalize)) {
      refuse_order(files, module);
    }
    gives_scores = read_output_name(module.config, is_dense) != kEmbeddingFeature;
    if (is_dense) width = add_dense(module, width, backend, plan);
    plan.info.normalizes = !is_dense;
  }
  if (gives_scores) {
    plan.tasks = {Task::kClassify};
    plan.info.embedding_size = plan.info.token_embedding_size = 0;
    plan.set_labels(numbered_labels(width));
  } else {
    plan.info.embedding_size = width;
    if (plan.uses_dense(Task::kTokenEmbed)) plan.info.token_embedding_size = width;
  }
  return plan;
}

void apply_sentence_settings(const SentenceFiles& files, PoolingPlan& plan) {
  const Config& settings = files.settings;
  PoolingInfo& info = plan.info;
  info.do_lower_case = files.transformer.find<bool>("do_lower_case").value_or(false);
  info.prompts.clear();
  if (const auto prompts = settings.child("prompts")) {
    for (const std::string& name : prompts->keys()) {
      info.prompts[name] = prompts->find<std::string>(name).value_or("");
    }
  }
  info.default_prompt_name = settings.find<std::string>("default_prompt_name").value_or("");
  if (!info.default_prompt_name.empty() && !info.prompts.contains(info.default_prompt_name)) {
    settings.fail("default_prompt_name",
                  fmt::format("is '{}', which is not among 'prompts'. Correct it.",
                              printable(info.default_prompt_name)));
  }
  if (plan.has(Task::kEmbed) && settings.has("truncate_dim")) {
    info.embedding_size =
        std::min(info.embedding_size, read_size(settings, "truncate_dim", std::nullopt, kMaxWidth));
  }
  if (plan.has(Task::kClassify)) {
    info.activation = read_label_activation(settings, "activation_fn").value_or(info.activation);
  }
}

}  // namespace graft
