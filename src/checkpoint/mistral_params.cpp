#include "checkpoint/mistral_params.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

namespace graft {
namespace {

// Every key that is read below, or that only training or Mistral's own runtime uses.
constexpr auto kMistralKeys = std::to_array<std::string_view>({"activation",
                                                               "causal",
                                                               "dim",
                                                               "dtype",
                                                               "head_dim",
                                                               "hidden_dim",
                                                               "llama_4_scaling",
                                                               "lora",
                                                               "max_batch_size",
                                                               "max_position_embeddings",
                                                               "max_seq_len",
                                                               "model_type",
                                                               "moe",
                                                               "n_heads",
                                                               "n_kv_heads",
                                                               "n_layers",
                                                               "norm_eps",
                                                               "quantization",
                                                               "quantization_config",
                                                               "rope_theta",
                                                               "sliding_window",
                                                               "tied_embeddings",
                                                               "vision_encoder",
                                                               "vocab_size",
                                                               "yarn"});
constexpr int kMistralEosId = 2;            // in each of its vocabularies
constexpr int kDefaultPositions = 128'000;  // as in vLLM
constexpr int kMaxMistralLayers = 4096;

[[noreturn]] void refuse_param(const Config& params, std::string_view key) {
  params.fail(key,
              "asks for something that graft does not run from Mistral's own files. Use the "
              "model's Hugging Face files.",
              Fault::kUnsupported);
}

void refuse_other_params(const Config& params, std::span<const std::string_view> known) {
  for (const std::string& key : params.keys()) {
    if (std::ranges::count(known, key) == 0 && !params.is_blank(key)) refuse_param(params, key);
  }
}

Json rope_of_params(const Config& params) {
  // Only the first model, which has a window, was published with the smaller base left out.
  Json rope = {{"rope_type", "default"},
               {"rope_theta", params.get("rope_theta", params.has("sliding_window") ? 1e4 : 1e6)}};
  constexpr const char* kLength = "original_max_position_embeddings";
  if (const auto yarn = params.child("yarn")) {
    refuse_other_params(*yarn, std::to_array<std::string_view>(
                                   {"factor", kLength, "beta", "alpha", "apply_scale"}));
    rope.update({{"rope_type", "yarn"},
                 {"factor", yarn->require<double>("factor")},
                 {kLength, yarn->require<int>(kLength)},
                 {"beta_fast", yarn->get("beta", 32.0)},
                 {"beta_slow", yarn->get("alpha", 1.0)}});
    if (!yarn->get("apply_scale", true)) rope["attention_factor"] = 1.0;
  }
  if (const auto scaling = params.child("llama_4_scaling")) {
    // config.json has one original length for both.
    const int length = scaling->require<int>(kLength);
    if (rope.value(kLength, length) != length) refuse_param(*scaling, kLength);
    rope.update({{kLength, length}, {"llama_4_scaling_beta", scaling->require<double>("beta")}});
  }
  return rope;
}

// A list of windows repeats over the layers, with null for full attention.
void add_windows(const Config& params, Json& config) {
  constexpr const char* kKey = "sliding_window";
  config[kKey] = nullptr;
  if (params.is_blank(kKey)) return;
  const Json& pattern = params.json()[kKey];
  if (!pattern.is_array()) {
    config[kKey] = params.require<int>(kKey);
    return;
  }
  if (config["model_type"] != "mistral") refuse_param(params, kKey);
  for (int layer = 0; layer < std::min(params.require<int>("n_layers"), kMaxMistralLayers);
       ++layer) {
    const Json& window = pattern[layer % pattern.size()];
    config["layer_types"].push_back(window.is_null() ? "full_attention" : "sliding_attention");
    if (window.is_null()) continue;
    if (!config[kKey].is_null() && config[kKey] != window) refuse_param(params, kKey);
    config[kKey] = window;
  }
}

void add_mistral_experts(const Config& moe, Json& config) {
  refuse_other_params(moe, std::to_array<std::string_view>({"num_experts", "num_experts_per_tok"}));
  config.update({{"model_type", "mixtral"},
                 {"num_local_experts", moe.require<int>("num_experts")},
                 {"num_experts_per_tok", moe.require<int>("num_experts_per_tok")}});
}

Json decoder_of_params(const Config& params, int default_positions) {
  refuse_other_params(params, kMistralKeys);
  if (params.find<std::string>("model_type").value_or("transformer") != "transformer") {
    refuse_param(params, "model_type");
  }
  if (!params.find<bool>("causal").value_or(true)) refuse_param(params, "causal");
  const int num_heads = params.require<int>("n_heads");
  const auto positions = params.find<int>("max_position_embeddings");
  Json config = {
      {"model_type", params.has("llama_4_scaling") ? "ministral3" : "mistral"},
      {"vocab_size", params.require<int>("vocab_size")},
      {"hidden_size", params.require<int>("dim")},
      {"intermediate_size", params.require<int>("hidden_dim")},
      {"num_hidden_layers", params.require<int>("n_layers")},
      {"num_attention_heads", num_heads},
      {"num_key_value_heads", params.get("n_kv_heads", num_heads)},
      {"head_dim", params.get("head_dim", params.require<int>("dim") / std::max(num_heads, 1))},
      {"hidden_act", params.get<std::string>("activation", "silu")},
      {"rms_norm_eps", params.require<double>("norm_eps")},
      {"max_position_embeddings", positions.value_or(params.get("max_seq_len", default_positions))},
      {"tie_word_embeddings", params.get("tied_embeddings", false)},
      {"rope_parameters", rope_of_params(params)}};
  if (const auto moe = params.child("moe")) {
    if (params.has("llama_4_scaling")) refuse_param(params, "llama_4_scaling");
    add_mistral_experts(*moe, config);
  }
  add_windows(params, config);
  return config;
}

// Null if the weights are plain. Other tools write their own config under either key.
Json quantization_of_params(const Config& params) {
  const auto own =
      params.child(params.has("quantization") ? "quantization" : "quantization_config");
  if (!own || own->has("quant_method")) return own ? own->json() : Json();
  if (own->require<std::string>("qformat_weight") != "fp8_e4m3")
    refuse_param(*own, "qformat_weight");
  Json config = {{"quant_method", "fp8"}};
  if (own->find<std::string>("qscheme_weight") == "BLOCK") {
    config["weight_block_size"] = {own->require<int>("block_size_out"),
                                   own->require<int>("block_size_in")};
  }
  return config;
}

// Mistral 3's wrapper around `decoder`.
Json as_mistral3(const Config& tower, const Json& decoder) {
  Json vision = {{"model_type", "pixtral"},
                 {"hidden_act", "silu"},
                 {"rope_theta", tower.require<double>("rope_theta")}};
  for (const char* key : {"hidden_size", "intermediate_size", "num_hidden_layers",
                          "num_attention_heads", "num_channels", "image_size", "patch_size"}) {
    vision[key] = tower.require<int>(key);
  }
  return {{"model_type", "mistral3"},
          {"text_config", decoder},
          {"vision_config", vision},
          {"tie_word_embeddings", decoder["tie_word_embeddings"]},
          {"image_token_index", tower.get("image_token_id", 10)},
          {"spatial_merge_size", tower.get("spatial_merge_size", 1)},
          {"multimodal_projector_bias", tower.get("adapter_bias", true)},
          {"projector_hidden_act", "gelu"},
          {"vision_feature_layer", -1}};
}

// Mistral's older files leave the context length out.
int find_default_positions(const SideConfigs& side_configs) {
  const auto other = side_configs.find("config.json");
  if (!other) return kDefaultPositions;
  return other->child("text_config")
      .value_or(*other)
      .get("max_position_embeddings", kDefaultPositions);
}

}  // namespace

Config config_of_mistral_params(const Config& params, SideConfigs& side_configs) {
  const auto make = [&](const Json& json) {
    return Config::parse(json.dump(), params.file_name());
  };
  Json config = decoder_of_params(params, find_default_positions(side_configs));
  // Pixtral's first projector, which merges no patches, is not one that graft runs.
  const auto tower = params.child("vision_encoder");
  if (tower && tower->find<std::string>("mm_projector_id") == "patch_merge") {
    config = as_mistral3(*tower, config);
    const int longest_edge = tower->get("max_image_size", tower->require<int>("image_size"));
    side_configs.made.emplace("preprocessor_config.json",
                              make({{"size", {{"longest_edge", longest_edge}}}}));
  }
  config["quantization_config"] = quantization_of_params(params);
  side_configs.made.emplace("generation_config.json", make({{"eos_token_id", kMistralEosId}}));
  return make(config);
}

}  // namespace graft
