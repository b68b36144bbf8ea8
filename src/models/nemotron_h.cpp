#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "layers/activation.h"
#include "layers/latent_sparse_mlp.h"
#include "models/families.h"
#include "models/mamba_settings.h"
#include "models/mixtures.h"

namespace graft {
namespace {

// A letter for each layer's one block, as in hybrid_override_pattern.
std::string read_block_pattern(const Config& config) {
  constexpr std::string_view kLetters = "M*-E";
  constexpr std::array<std::string_view, 4> kTypes = {"linear_attention", "full_attention", "mlp",
                                                      "moe"};
  const auto types = find_layer_types(config);
  const char* key = types ? layer_types_key(config) : "hybrid_override_pattern";
  std::string pattern = types ? "" : config.get<std::string>(key, "ME*-");
  for (const std::string& type : types.value_or(std::vector<std::string>())) {
    const auto* found = std::ranges::find(kTypes, type);
    pattern += found == kTypes.end() ? '?' : kLetters[found - kTypes.begin()];
  }
  if (pattern.empty() || pattern.size() > kMaxCount ||
      pattern.find_first_not_of(kLetters) != std::string::npos) {
    config.fail(
        key, fmt::format("must list from 1 to {} layers, each of them {}. Correct it.", kMaxCount,
                         types ? "linear_attention, full_attention, mlp or moe" : "M, *, - or E"));
  }
  return pattern;
}

// Of two spellings, transformers prefers the older.
Mamba2Config read_nemotron_mamba(const DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  const auto key = [&](const char* older, const char* name) {
    return config.has(older) ? older : name;
  };
  const int heads = read_size(config, "mamba_num_heads", 128, kMaxScanSize);
  Mamba2Config mamba{
      .hidden_size = decoder.spec.hidden_size,
      .shape = {heads, read_size(config, "mamba_head_dim", 64, kMaxScanSize),
                read_scan_groups(config, key("mamba_n_groups", "n_groups"), 8, heads),
                read_size(config, "ssm_state_size", 128, kMaxScanSize)},
      .conv = {read_size(config, key("mamba_d_conv", "conv_kernel"), 4, kMaxConvWidth),
               config.get(key("mamba_conv_bias", "use_conv_bias"), true),
               read_activation(config, "mamba_hidden_act", "silu")},
      .has_bias = config.get("use_bias", false),
      .eps = decoder.spec.norm.eps};
  read_step_limits(config, key("mamba_dt_limit", "time_step_limit"), mamba);
  return mamba;
}

std::unique_ptr<FeedForward> make_nemotron_mlp(const DecoderBuilder& decoder,
                                               const WeightScope& scope, int width) {
  const bool has_bias = decoder.parts.config.get("mlp_bias", false);
  const Linear up(scope / "up_proj", width, decoder.spec.hidden_size, has_bias);
  const Linear down(scope / "down_proj", decoder.spec.hidden_size, width, has_bias);
  return std::make_unique<UngatedMlp>(up, decoder.activation, down);
}

std::unique_ptr<FeedForward> make_nemotron_mixture(const DecoderBuilder& decoder,
                                                   const WeightScope& scope) {
  const Config& config = decoder.parts.config;
  ExpertsConfig experts = read_grouped_routing(
      decoder, {.n_routed_experts = 8, .num_experts_per_tok = 2, .moe_intermediate_size = 7688});
  experts.form.gate_up = GateUp::kNoGate;
  auto shared =
      make_nemotron_mlp(decoder, scope / "shared_experts",
                        read_size(config, "moe_shared_expert_intermediate_size", 7688, kMaxWidth));
  if (!config.has("moe_latent_size"))
    return make_grouped_mixture(scope, experts, std::move(shared));

  const Router router(scope / "gate", experts);
  const Parameter bias(scope / "gate.e_score_correction_bias", {experts.form.num_experts});
  const int latent = read_size(config, "moe_latent_size", {}, kMaxWidth);
  const bool has_bias = config.get("mlp_bias", false);
  const Linear narrow(scope / "fc1_latent_proj", latent, decoder.spec.hidden_size, has_bias);
  const Linear widen(scope / "fc2_latent_proj", decoder.spec.hidden_size, latent, has_bias);
  experts.form.hidden_size = latent;
  return std::make_unique<LatentSparseMlp>(
      router, narrow, Experts(scope / "experts", experts, {.selection_bias = bias}), widen,
      std::move(shared));
}

}  // namespace

DecoderSpec make_nemotron_h(const FamilyParts& parts) {
  const Config& config = parts.config;
  const std::string pattern = read_block_pattern(config);
  DecoderBuilder decoder(
      parts, {.vocab_size = 131072,
              .intermediate_size = 21504,
              .num_hidden_layers = static_cast<int>(pattern.size()),
              .num_key_value_heads = 8,
              .head_dim = config.find<int>("attention_head_dim").value_or(128),
              .max_position_embeddings = 4096,
              .rms_norm_eps = 1e-5,
              .activation = "relu2",
              .keys = {.norm_eps = "layer_norm_epsilon", .activation = "mlp_hidden_act"}});
  if (config.has("sliding_window")) {
    config.fail("sliding_window",
                "is set, but this family attends to every token. Set it to null.");
  }
  decoder.read_attention_bias();
  decoder.spec.embedding_name = "embeddings";
  decoder.spec.norm_name = "norm_f";
  decoder.layer_form.mixer = decoder.layer_form.mlp = {"norm"};
  for (int index = 0; index < std::ssize(pattern); ++index) {
    const WeightScope scope = decoder.layer(index) / "mixer";
    if (pattern[index] == 'M') {
      decoder.add_layer(
          {std::make_unique<Mamba2>(scope, read_nemotron_mamba(decoder), *parts.cache_plan)});
    } else if (pattern[index] == '*') {
      decoder.add_layer({decoder.self_attn(index, "mixer").build()});
    } else if (pattern[index] == '-') {
      decoder.add_layer({.mlp = make_nemotron_mlp(decoder, scope, decoder.intermediate_size)});
    } else {
      decoder.add_layer({.mlp = make_nemotron_mixture(decoder, scope)});
    }
  }
  parts.scope.table->skip_tree("mtp", "the draft head changes no answer");
  return std::move(decoder.spec);
}

}  // namespace graft
