#include "checkpoint/gguf/config_builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"

namespace graft::gguf {

ConfigBuilder::ConfigBuilder(Config metadata, const std::vector<StoredTensor>& tensors,
                             bool has_values)
    : config(Json::object()), metadata_(std::move(metadata)), has_values_(has_values) {
  for (const StoredTensor& tensor : tensors) tensors_.emplace(tensor.name, &tensor);
  const int num_blocks = size("block_count", {}, kMaxCount);
  const int num_drafts = find<int>("nextn_predict_layers").value_or(0);
  if (num_drafts < 0 || num_drafts >= num_blocks) refuse("nextn_predict_layers");
  num_layers = num_blocks - num_drafts;
  hidden_size = size("embedding_length");

  const auto embedding = tensors_.find("token_embd.weight");
  if (embedding == tensors_.end() || embedding->second->shape.empty()) {
    throw CheckpointError(
        Fault::kMissingTensor, "token_embd.weight",
        fmt::format("{}: tensor 'token_embd.weight' is missing. Give the file of a whole model.",
                    metadata_.file_name()));
  }
  config = {{"model_type", nullptr},
            {"vocab_size", embedding->second->shape[0]},
            {"hidden_size", hidden_size},
            {"num_hidden_layers", num_layers},
            {"max_position_embeddings", size("context_length", {}, kMaxPositions)},
            {"tie_word_embeddings", !tensors_.contains("output.weight")}};
  ignore({"vocab_size", "vocab_size_unpadded", "tensor_data_layout"});
}

int ConfigBuilder::size(const char* key, std::optional<int> fallback, int most) {
  read_.insert(key);
  return read_size(metadata_, key, fallback, most);
}

void ConfigBuilder::copy(std::initializer_list<std::pair<const char*, const char*>> keys) {
  for (const auto& [key, name] : keys) {
    read_.insert(key);
    if (metadata_.has(key)) config[name] = metadata_.json()[key];
  }
}

void ConfigBuilder::expect(const char* key, const Json& only) {
  read_.insert(key);
  if (metadata_.has(key) && metadata_.json()[key] != only) refuse(key);
}

void ConfigBuilder::refuse(std::string_view key) const {
  const std::string value =
      metadata_.has(key) ? printable(metadata_.json()[std::string(key)].dump()) : "missing";
  metadata_.fail(key,
                 fmt::format("is {}, which graft does not compute for this architecture. If graft "
                             "runs the original model, give its config with --hf-config-path.",
                             value),
                 Fault::kUnsupported);
}

std::vector<int> ConfigBuilder::by_layer(const char* key, std::optional<int> fallback) {
  read_.insert(key);
  auto values = fallback && !metadata_.has(key) ? std::vector{*fallback}
                                                : metadata_.require<std::vector<int>>(key);
  if (values.size() != 1 && std::ssize(values) < num_layers) {
    metadata_.fail(key, fmt::format("lists {} layers, but there are {}. Convert the model again.",
                                    values.size(), num_layers));
  }
  const int first = values.front();
  values.resize(num_layers, first);
  return values;
}

int ConfigBuilder::same_in_layers(const char* key, std::optional<int> fallback,
                                  const std::vector<bool>& is_chosen) {
  const std::vector<int> values = by_layer(key, fallback);
  std::set<int> chosen;
  for (int layer = 0; layer < num_layers; ++layer) {
    if (is_chosen.empty() ? values[layer] != 0 : is_chosen[layer]) chosen.insert(values[layer]);
  }
  if (chosen.size() > 1) refuse(key);
  // If no layer uses the value, any valid one will do.
  return chosen.empty() ? 1 : *chosen.begin();
}

std::vector<bool> ConfigBuilder::pattern(const char* key, int period) {
  if (metadata_.has(key) && metadata_.json()[key].is_array()) {
    const std::vector<int> flags = by_layer(key);
    return {flags.begin(), flags.end()};
  }
  period = size(key, period);
  std::vector<bool> flags(num_layers);
  for (int layer = 0; layer < num_layers; ++layer) flags[layer] = (layer + 1) % period != 0;
  return flags;
}

void ConfigBuilder::set_layer_types(const char* other, const std::vector<bool>& is_other) {
  Json& types = config["layer_types"] = Json::array();
  for (const bool flag : is_other) types.push_back(flag ? other : "full_attention");
}

const StoredTensor* ConfigBuilder::tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : found->second;
}

bool ConfigBuilder::layer_has(std::string_view name, std::optional<int> layer) const {
  if (layer) return tensors_.contains(fmt::format("blk.{}.{}", *layer, name));
  for (int index = 0; index < num_layers; ++index) {
    if (layer_has(name, index)) return true;
  }
  return false;
}

std::optional<std::vector<float>> ConfigBuilder::values(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  const StoredTensor& tensor = *found->second;
  tensor.require_dtype({DType::kF32, DType::kF16, DType::kBF16});
  if (tensor.num_elements() > kMaxCount) refuse_values(name);
  return has_values_ ? tensor.to_floats() : std::vector(tensor.num_elements(), 1.0F);
}

void ConfigBuilder::refuse_values(const std::string& name) const {
  tensors_.at(name)->fail(
      "holds settings that no config of this architecture gives. Convert the model again, or give "
      "its config with --hf-config-path.",
      Fault::kUnsupported);
}

void ConfigBuilder::read_heads() {
  const int num_heads = same_in_layers("attention.head_count");
  if (num_heads < 1) refuse("attention.head_count");
  head_dim = size("attention.key_length", hidden_size / num_heads, kMaxCount);
  expect("attention.value_length", head_dim);
  config["num_attention_heads"] = num_heads;
  config["num_key_value_heads"] = same_in_layers("attention.head_count_kv", num_heads);
  config["head_dim"] = head_dim;
}

void ConfigBuilder::read_rope_scaling(Json& rope) {
  const auto move = [&](const char* key, const char* name) {
    read_.insert(key);
    if (metadata_.has(key)) rope[name] = metadata_.json()[key];
  };
  const std::string kind = find<std::string>("rope.scaling.type").value_or("linear");
  const double older = find<double>("rope.scale_linear").value_or(0);
  const double factor = find<double>("rope.scaling.factor").value_or(older);
  ignore({"rope.scaling.finetuned", "rope.scaling.original_context_length"});
  if (kind != "none" && kind != "linear" && kind != "yarn" && kind != "longrope") {
    refuse("rope.scaling.type");
  }
  if (kind == "none" || kind == "longrope" || factor == 0 || (factor == 1 && kind == "linear")) {
    return;
  }
  rope["rope_type"] = kind;
  rope["factor"] = factor;
  if (kind != "yarn") return;
  move("rope.scaling.original_context_length", "original_max_position_embeddings");
  move("rope.scaling.yarn_attn_factor", "attention_factor");
  move("rope.scaling.yarn_beta_fast", "beta_fast");
  move("rope.scaling.yarn_beta_slow", "beta_slow");
  move("rope.scaling.yarn_truncate", "truncate");
  expect("rope.scaling.yarn_ext_factor", 1);
}

void ConfigBuilder::read_rope(double default_theta) {
  Json rope = {{"rope_type", "default"},
               {"rope_theta", find<double>("rope.freq_base").value_or(default_theta)}};
  const int width = size("rope.dimension_count", head_dim, head_dim);
  if (width != head_dim) {
    // The model rounds head_dim * share down.
    const double share = static_cast<double>(width) / head_dim;
    rope["partial_rotary_factor"] = share * head_dim < width ? std::nextafter(share, 1.0) : share;
  }
  read_rope_scaling(rope);

  // A divisor for each frequency is what LongRoPE has. Llama 3's scaling is stored that way too.
  const auto divisors = [&](const char* name) {
    auto found = values(name);
    if (found && (std::ssize(*found) != width / 2 || std::ranges::min(*found) <= 0 ||
                  rope["rope_type"] != "default")) {
      refuse_values(name);
    }
    return found;
  };
  const auto fixed = divisors("rope_freqs.weight");
  const auto when_long = divisors("rope_factors_long.weight");
  const auto when_short = divisors("rope_factors_short.weight");
  if (when_long.has_value() != when_short.has_value() || (when_long && fixed)) {
    refuse_values(when_long ? "rope_factors_long.weight" : "rope_factors_short.weight");
  }
  if (fixed) {
    rope.update({{"rope_type", "longrope"},
                 {"short_factor", *fixed},
                 {"long_factor", *fixed},
                 {"attention_factor", 1}});
  } else if (when_long && when_short) {
    rope.update({{"rope_type", "longrope"},
                 {"short_factor", *when_short},
                 {"long_factor", *when_long},
                 {"attention_factor", find<double>("rope.scaling.attn_factor").value_or(1)},
                 {"original_max_position_embeddings",
                  size("rope.scaling.original_context_length", {}, kMaxPositions)}});
  } else if (find<std::string>("rope.scaling.type") == "longrope") {
    refuse("rope.scaling.type");
  }
  if (!when_long) expect("rope.scaling.attn_factor", 1);
  config["rope_parameters"] = std::move(rope);
}

void ConfigBuilder::read_decoder(double default_theta) {
  read_heads();
  read_rope(default_theta);
  config["intermediate_size"] = same_in_layers("feed_forward_length", 0);
  ignore({"attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"});
  config["rms_norm_eps"] = metadata_.require<double>("attention.layer_norm_rms_epsilon");
}

void ConfigBuilder::read_biases() {
  config["attention_bias"] = layer_has("attn_q.bias") || layer_has("attn_qkv.bias");
  config["mlp_bias"] = layer_has("ffn_up.bias");
}

std::optional<int> ConfigBuilder::read_window() {
  const int window = find<int>("attention.sliding_window").value_or(0);
  config["sliding_window"] = window != 0 ? Json(window) : Json();
  return window != 0 ? std::optional(window) : std::nullopt;
}

Json ConfigBuilder::finish() {
  if (!read_.contains("attention.causal")) expect("attention.causal", true);
  for (const auto& item : metadata_.json().items()) {
    // Converters write 0 for a feature that is off.
    if (!read_.contains(item.key()) && item.value() != 0) refuse(item.key());
  }
  if (wrapper.empty()) return std::move(config);
  const Json is_tied = config["tie_word_embeddings"];
  return {{"model_type", wrapper},
          {"tie_word_embeddings", is_tied},
          {"text_config", std::move(config)}};
}

}  // namespace graft::gguf
