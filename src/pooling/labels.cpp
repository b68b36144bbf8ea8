#include "pooling/labels.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/module_names.h"

namespace graft {
namespace {

constexpr const char* kLabelNames = "id2label";
constexpr const char* kLabelTokens = "classifier_from_token";

std::optional<std::int64_t> find_token(const Config& tokenizer, const Json& text) {
  const Json& root = tokenizer.json();
  const auto has = [](const Json& object, const char* key) { return object.contains(key); };
  if (has(root, "added_tokens")) {
    for (const Json& added : root["added_tokens"]) {
      if (!has(added, "content") || added["content"] != text || !has(added, "id")) continue;
      if (added["id"].is_number_integer()) return added["id"].get<std::int64_t>();
    }
  }
  if (!has(root, "model") || !has(root["model"], "vocab")) return std::nullopt;
  const Json& vocab = root["model"]["vocab"];
  if (const auto found = vocab.find(text.get<std::string>()); found != vocab.end()) {
    return found->is_number_integer() ? std::optional(found->get<std::int64_t>()) : std::nullopt;
  }
  // A Unigram model lists pairs of a text and a score.
  for (std::size_t id = 0; vocab.is_array() && id < vocab.size(); ++id) {
    if (vocab[id].is_array() && !vocab[id].empty() && vocab[id][0] == text) return id;
  }
  return std::nullopt;
}

std::vector<TokenId> read_label_token_ids(const Config& config, const SideConfigs& side_configs,
                                          int num_logits) {
  const Json& tokens = config.json()[kLabelTokens];
  if (!tokens.is_array() || tokens.empty()) {
    config.fail(kLabelTokens, R"(must be a list of tokens, such as ["no", "yes"]. Correct it.)");
  }
  const std::optional<Config> tokenizer = side_configs.find("tokenizer.json");
  std::vector<TokenId> ids;
  for (const Json& token : tokens) {
    std::optional<std::int64_t> id;
    if (token.is_number_integer()) id = token.get<std::int64_t>();
    if (token.is_string() && tokenizer) id = find_token(*tokenizer, token);
    if (!id) {
      config.fail(
          kLabelTokens,
          fmt::format("has an entry, number {}, that is no token in a tokenizer.json beside "
                      "the model. Spell it as that file does, or give its id.",
                      ids.size() + 1));
    }
    ids.push_back(checked_label_token(config, kLabelTokens, *id, num_logits));
  }
  return ids;
}

}  // namespace

std::optional<int> count_labels(const Config& config) {
  if (config.is_object(kLabelNames) && !config.is_blank(kLabelNames)) {
    return static_cast<int>(config.json()[kLabelNames].size());
  }
  if (!config.has("num_labels")) return std::nullopt;
  return read_size(config, "num_labels", std::nullopt, kMaxWidth);
}

std::optional<std::vector<std::string>> read_labels(const Config& config, int count) {
  if (config.is_blank(kLabelNames)) return std::nullopt;
  const Json& names = config.json()[kLabelNames];
  std::map<std::string, const Json*> by_key;
  for (const auto& item : names.items()) by_key[item.key()] = &item.value();
  std::vector<std::string> labels;
  for (int index = 0; index < count; ++index) {
    const auto found = by_key.find(std::to_string(index));
    if (!names.is_object() || std::ssize(by_key) != count || found == by_key.end() ||
        found->second->is_structured()) {
      config.fail(
          kLabelNames,
          fmt::format("does not fit the classification head, which needs an object of names "
                      "with the keys 0 to {}. Correct it or remove it.",
                      count - 1),
          Fault::kConfigMismatch);
    }
    const Json& name = *found->second;
    labels.push_back(name.is_string() ? name.get<std::string>()
                     : name.is_null() ? ""
                                      : name.dump());
  }
  return labels;
}

std::vector<std::string> numbered_labels(int count) {
  std::vector<std::string> labels(count);
  for (int index = 0; index < count; ++index) labels[index] = fmt::format("LABEL_{}", index);
  return labels;
}

std::optional<std::string> read_label_activation(const Config& config, const char* key) {
  const auto path = config.find<std::string>(key);
  if (!path) return std::nullopt;
  std::string name = to_lower(leaf_of(*path));
  if (path->starts_with("torch.nn.") &&
      (name == "identity" || name == "sigmoid" || name == "softmax")) {
    return name;
  }
  config.fail(key,
              fmt::format("is '{}', which graft does not run. Set it to torch.nn.Identity, Sigmoid "
                          "or Softmax.",
                          printable(*path)),
              Fault::kUnsupported);
}

std::optional<std::string> read_label_activation(const Config& config) {
  if (const auto nested = config.child("sentence_transformers")) {
    if (auto name = read_label_activation(*nested, "activation_fn")) return name;
  }
  if (auto name = read_label_activation(config, "sbert_ce_default_activation_function"))
    return name;
  if (!config.is_string("problem_type")) return std::nullopt;
  const auto problem = config.require<std::string>("problem_type");
  if (problem == "regression") return "identity";
  if (problem == "multi_label_classification") return "sigmoid";
  return std::nullopt;
}

PoolingPlan read_label_token_plan(const PoolingBasis& basis, const Config& config,
                                  const SideConfigs& side_configs) {
  const std::vector<TokenId> ids = read_label_token_ids(config, side_configs, basis.num_logits);
  const auto count = static_cast<int>(ids.size());
  const std::string method = config.find<bool>("is_original_qwen3_reranker").value_or(false)
                                 ? "from_2_way_softmax"
                                 : config.find<std::string>("method").value_or("");
  if (method == "no_post_processing") return label_token_plan(basis, {ids}, numbered_labels(count));
  if (method != "from_2_way_softmax") {
    config.fail(
        "method",
        "must be from_2_way_softmax or no_post_processing beside classifier_from_token. Set "
        "it with --hf-overrides.");
  }
  if (count != 2) {
    config.fail(kLabelTokens, fmt::format("has {} tokens, but from_2_way_softmax takes the one for "
                                          "false and the one for true. Correct it.",
                                          count));
  }
  return label_token_plan(basis, {{ids[1]}, ids[0]}, numbered_labels(1));
}

TokenId checked_label_token(const Config& config, const char* key, std::int64_t id,
                            int num_logits) {
  if (num_logits == 0) {
    config.fail(key,
                "scores with the logits of tokens, but the model is served with no head for them. "
                "Serve a causal language model, without --convert.",
                Fault::kUnsupported);
  }
  if (id >= 0 && id < num_logits) return static_cast<TokenId>(id);
  config.fail(
      key, fmt::format("names the token {}, but the model's ids run from 0 to {}. Correct it.", id,
                       num_logits - 1));
}

}  // namespace graft
