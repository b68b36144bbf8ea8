#include "models/qwen3_5.h"

#include <fmt/format.h>

#include "models/families.h"
#include "models/mixtures.h"
#include "models/mrope.h"

namespace graft {
namespace {

constexpr DecoderDefaults kDenseDefaults = {.vocab_size = 248320,
                                            .intermediate_size = 12288,
                                            .num_attention_heads = 16,
                                            .num_key_value_heads = 4,
                                            .head_dim = 256,
                                            .max_position_embeddings = 32768,
                                            .norm_kind = NormKind::kRmsPlusOne};

DeltaNetConfig read_delta_net(const DecoderBuilder& decoder) {
  constexpr int kMost = 1 << 10;
  const Config& config = decoder.parts.config;
  const DeltaShape shape{read_size(config, "linear_num_key_heads", 16, kMost),
                         read_size(config, "linear_num_value_heads", 32, kMost),
                         read_size(config, "linear_key_head_dim", 128, kMost),
                         read_size(config, "linear_value_head_dim", 128, kMost)};
  if (shape.num_value_heads % shape.num_key_heads != 0) {
    config.fail("linear_num_key_heads",
                fmt::format("is {}, which does not divide the {} value heads. Correct it.",
                            shape.num_key_heads, shape.num_value_heads));
  }
  return {
      decoder.spec.hidden_size,
      shape,
      {read_size(config, "linear_conv_kernel_dim", 4, kMaxConvWidth), false, decoder.activation},
      decoder.spec.norm.eps};
}

// q_proj gives each head's query, and then a gate for that head's output.
std::unique_ptr<TokenMixer> make_gated_attention(const DecoderBuilder& decoder, int index) {
  AttentionBuilder attention = decoder.self_attn(index);
  const int size = attention.config.heads.head_dim;
  const Linear q_proj = attention.projection("q_proj", 2 * attention.config.heads.query_size());
  attention.qkv.q = q_proj.columns(0, size, 2 * size);
  attention.qkv.gate = q_proj.columns(size, size, 2 * size);
  return attention.normalize_heads(decoder.spec.norm).rotate().build();
}

DeltaColumns declare_separate_inputs(const WeightScope& scope, const DeltaNetConfig& config) {
  const auto projection = [&](const char* name, int outputs) {
    return Linear(scope / name, outputs, config.hidden_size, false).columns();
  };
  const DeltaShape& shape = config.shape;
  return {{projection("in_proj_qkv", shape.qkv_size())},
          projection("in_proj_z", shape.value_size()),
          projection("in_proj_b", shape.num_value_heads),
          projection("in_proj_a", shape.num_value_heads)};
}

DecoderSpec finish_qwen3_5(DecoderBuilder& decoder, const MlpOfLayer& make_mlp) {
  decoder.read_rope({.share = 0.25});
  RopeConfig& rope = decoder.spec.ropes.front();
  rope.axes = read_interleaved_axes(find_rope_object(decoder.parts.config),
                                    static_cast<int>(rope.frequencies.size()), {11, 11, 10});
  add_delta_net_layers(decoder, declare_separate_inputs, make_mlp);
  return std::move(decoder.spec);
}

}  // namespace

void add_delta_net_layers(DecoderBuilder& decoder, DeclareDeltaInputs declare_inputs,
                          const MlpOfLayer& make_mlp) {
  const Config& config = decoder.parts.config;
  decoder.read_attention_bias();
  const DeltaNetConfig delta_net = read_delta_net(decoder);
  const int interval = read_size(config, "full_attention_interval", 4, kMaxCount);
  const auto is_linear =
      read_layer_types(config, "linear_attention", all_but_every(interval, decoder.num_layers));
  for (int index = 0; index < decoder.num_layers; ++index) {
    std::unique_ptr<TokenMixer> mixer;
    if (is_linear[index]) {
      const WeightScope scope = decoder.layer(index) / "linear_attn";
      mixer = std::make_unique<GatedDeltaNet>(scope, delta_net, declare_inputs(scope, delta_net),
                                              *decoder.parts.cache_plan);
    } else {
      mixer = make_gated_attention(decoder, index);
    }
    decoder.add_layer({std::move(mixer), make_mlp(index)});
  }
  decoder.parts.scope.table->skip_tree("mtp", "the draft head changes no answer");
}

DecoderSpec make_qwen3_5(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, kDenseDefaults);
  return finish_qwen3_5(decoder, [&](int index) { return decoder.mlp(index); });
}

DecoderSpec make_qwen3_5_moe(const FamilyParts& parts) {
  DecoderDefaults defaults = kDenseDefaults;
  defaults.hidden_size = 2048;
  defaults.intermediate_size.reset();
  defaults.num_hidden_layers = 40;
  defaults.num_key_value_heads = 2;
  DecoderBuilder decoder(parts, defaults);
  const Config& config = parts.config;
  const ExpertsConfig experts =
      decoder.experts(read_size(config, "num_experts", 256, kMaxCount), "num_experts_per_tok", 8,
                      read_size(config, "moe_intermediate_size", 512, kMaxWidth));
  const int shared_width = read_size(config, "shared_expert_intermediate_size", 512, kMaxWidth);
  return finish_qwen3_5(decoder, [&](int index) {
    return make_qwen_mixture(decoder, decoder.layer(index) / "mlp", experts, shared_width);
  });
}

}  // namespace graft
