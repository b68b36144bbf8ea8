#include <cmath>

#include "models/families.h"

namespace graft {
namespace {

constexpr DecoderDefaults kGpt2Defaults = {.vocab_size = 50257,
                                           .hidden_size = 768,
                                           .num_hidden_layers = 12,
                                           .num_attention_heads = 12,
                                           .max_position_embeddings = 1024,
                                           .rms_norm_eps = 1e-5,
                                           .norm_kind = NormKind::kLayerNorm,
                                           .activation = "gelu_new",
                                           .keys = {"n_embd", "n_layer", "n_head", "n_positions",
                                                    "layer_norm_epsilon", "activation_function"}};

Linear conv1d(const WeightScope& scope, int outputs, int inputs) {
  return Linear(scope.table->add_conv1d(scope.name, outputs, inputs));
}

}  // namespace

DecoderSpec make_gpt2(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, kGpt2Defaults);
  const int size = decoder.spec.hidden_size;
  if (parts.max_model_len > decoder.max_position_embeddings) {
    config.fail(
        "n_positions",
        "is below --max-model-len, and learned positions cannot be extended. Lower the flag.");
  }
  decoder.spec.embedding_name = "wte";
  decoder.spec.norm_name = "ln_f";
  // A few outputs of ln_f are hundreds of times the rest, and would magnify the head's rounding.
  decoder.spec.head_use = WeightUse::kLayer;
  decoder.spec.learned_positions.emplace(parts.scope.table->add_position_embedding(
      (parts.scope / "wpe").name, decoder.max_position_embeddings, size));
  decoder.layers_name = "h";
  decoder.layer_form.mixer = {"ln_1"};
  decoder.layer_form.mlp = {"ln_2"};
  const int width = read_size(config, "n_inner", 4 * size, kMaxWidth);
  const HeadShape heads = decoder.attention.heads;
  const double scale = config.get("scale_attn_weights", true) ? 1 / std::sqrt(heads.head_dim) : 1;
  const bool divides_by_depth = config.get("scale_attn_by_inverse_layer_idx", false);

  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.scale = static_cast<float>(divides_by_depth ? scale / (index + 1) : scale);
    AttentionBuilder attention = decoder.self_attn(index, "attn");
    attention.fuse_qkv(conv1d(attention.scope / "c_attn", heads.qkv_size(), size));
    attention.o_proj = conv1d(attention.scope / "c_proj", size, heads.query_size());
    for (const char* mask : {"bias", "masked_bias"}) {
      parts.scope.table->skip_tree((attention.scope / mask).name, "it is the causal mask");
    }
    const Linear up = conv1d(decoder.layer(index) / "mlp.c_fc", width, size);
    const Linear down = conv1d(decoder.layer(index) / "mlp.c_proj", size, width);
    decoder.add_layer(
        {attention.build(), std::make_unique<UngatedMlp>(up, decoder.activation, down)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
