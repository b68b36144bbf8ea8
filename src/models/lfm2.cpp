#include <algorithm>

#include "layers/short_conv.h"
#include "models/families.h"
#include "models/mixtures.h"

namespace graft {
namespace {

constexpr DecoderDefaults kLfm2Defaults = {.vocab_size = 65536,
                                           .hidden_size = 2560,
                                           .num_key_value_heads = 8,
                                           .max_position_embeddings = 128000,
                                           .rms_norm_eps = 1e-5,
                                           .keys = {.norm_eps = "norm_eps", .activation = nullptr}};

// The config gives the width of an ungated MLP, which is then cut to keep the parameter count.
int read_adjusted_width(const Config& config) {
  const char* key = config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size";
  const int width = read_size(config, key, 12288, kMaxWidth);
  if (!config.get("block_auto_adjust_ff_dim", true)) return width;
  const char* factor_key = "block_ffn_dim_multiplier";
  const int cut = 2 * width / 3;
  const double scaled = config.get(factor_key, 1.0) * cut;
  if (scaled < 1 || scaled > kMaxWidth)
    config.fail(factor_key, "gives the MLP an impossible width. Correct it.");
  if (config.contains(factor_key) && !config.has(factor_key)) return cut;
  return round_up(static_cast<int>(scaled), read_size(config, "block_multiple_of", 256, kMaxWidth));
}

template <class MakeMlp>
DecoderSpec finish_lfm2(DecoderBuilder& decoder, const MakeMlp& make_mlp) {
  const Config& config = decoder.parts.config;
  decoder.read_rope({.theta = 1e6});
  decoder.spec.is_tied = config.find<bool>("tie_embedding");
  decoder.spec.norm_name = "embedding_norm";
  decoder.layer_form.mixer = {"operator_norm"};
  decoder.layer_form.mlp = {"ffn_norm"};
  decoder.mlp_names = {"w1", "w3", "w2"};
  const ConvConfig conv{read_size(config, "conv_L_cache", 3, kMaxConvWidth),
                        config.get("conv_bias", false)};
  std::vector<bool> is_conv(decoder.num_layers);
  if (const auto full = config.find<std::vector<int>>("full_attn_idxs")) {
    for (int index = 0; index < decoder.num_layers; ++index)
      is_conv[index] = std::ranges::count(*full, index) == 0;
  }
  is_conv = read_layer_types(config, "conv", is_conv);

  const int hidden_size = decoder.spec.hidden_size;
  for (int index = 0; index < decoder.num_layers; ++index) {
    const WeightScope layer = decoder.layer(index);
    std::unique_ptr<TokenMixer> mixer;
    if (is_conv[index]) {
      mixer =
          std::make_unique<ShortConv>(layer / "conv", hidden_size, conv, *decoder.parts.cache_plan);
    } else {
      AttentionBuilder attention = decoder.self_attn(index);
      attention.o_proj.emplace(attention.scope / "out_proj", hidden_size,
                               attention.config.heads.query_size(), false);
      mixer = attention.normalize_heads(decoder.spec.norm, "q_layernorm", "k_layernorm")
                  .rotate()
                  .build();
    }
    decoder.add_layer({std::move(mixer), make_mlp(index, layer / "feed_forward")});
  }
  return std::move(decoder.spec);
}

}  // namespace

DecoderSpec make_lfm2(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, kLfm2Defaults);
  const int width = read_adjusted_width(parts.config);
  return finish_lfm2(
      decoder, [&](int /*index*/, const WeightScope& scope) { return decoder.mlp(scope, width); });
}

DecoderSpec make_lfm2_moe(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderDefaults defaults = kLfm2Defaults;
  defaults.hidden_size = 2048;
  defaults.intermediate_size = 7168;
  DecoderBuilder decoder(parts, defaults);
  ExpertsConfig experts =
      decoder.experts(read_size(config, "num_experts", 32, kMaxCount), "num_experts_per_tok", 4,
                      read_size(config, "moe_intermediate_size", 1792, kMaxWidth));
  // transformers adds 1e-6 to the sum of the picked scores, which is left out here.
  experts.router.score =
      config.get("norm_topk_prob", true) ? RouterScore::kSigmoidOfPicked : RouterScore::kSigmoid;
  experts.router.scale = read_positive(config, "routed_scaling_factor", 1);
  const int num_dense = read_count(config, "num_dense_layers", 2);
  return finish_lfm2(
      decoder, [&](int index, const WeightScope& scope) -> std::unique_ptr<FeedForward> {
        if (index < num_dense) return decoder.mlp(scope, decoder.intermediate_size);
        const Router router(scope / "gate", experts);
        Experts::Adjustments adjustments;
        if (config.get("use_expert_bias", true)) {
          adjustments.selection_bias = Parameter(scope / "expert_bias", {experts.form.num_experts});
        }
        return std::make_unique<SparseMlp>(router,
                                           Experts(scope / "experts", experts, adjustments));
      });
}

}  // namespace graft
