// GPT-2, Phi-3 and OLMo.

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {

void read_gpt2(ConfigBuilder& builder) {
  Json& config = builder.config;
  config["model_type"] = "gpt2";
  builder.copy({{"embedding_length", "n_embd"},
                {"block_count", "n_layer"},
                {"context_length", "n_positions"},
                {"feed_forward_length", "n_inner"},
                {"attention.head_count", "n_head"},
                {"attention.layer_norm_epsilon", "layer_norm_epsilon"}});
  builder.expect("attention.head_count_kv", builder.size("attention.head_count"));
}

void read_phi3(ConfigBuilder& builder) {
  builder.config["model_type"] = "phi3";
  builder.read_decoder();
  builder.read_window();
}

// OLMo 2 is OLMo 3 with no window.
void read_olmo(ConfigBuilder& builder) {
  Json& config = builder.config;
  config["model_type"] = "olmo3";
  builder.read_decoder();
  builder.read_biases();
  const int period = builder.read_window() ? 4 : 1;
  builder.set_layer_types("sliding_attention",
                          builder.pattern("attention.sliding_window_pattern", period));
  const Json full = config["rope_parameters"];
  const double theta =
      builder.find<double>("rope.freq_base_swa").value_or(full["rope_theta"].get<double>());
  config["rope_parameters"] = {
      {"full_attention", full},
      {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", theta}}}};
}

Layout gpt2_layout(const Config& /*config*/) {
  using enum Rule::Change;
  return {.layers = "transformer.h",
          .outer = {{"token_embd", "transformer.wte"},
                    {"position_embd", "transformer.wpe"},
                    {"output_norm", "transformer.ln_f"},
                    {"output", "lm_head"}},
          .inner = {{"attn_norm", "ln_1"},
                    {"attn_qkv", "attn.c_attn", kConv1d},
                    {"attn_output", "attn.c_proj", kConv1d},
                    {"ffn_norm", "ln_2"},
                    {"ffn_up", "mlp.c_fc", kConv1d},
                    {"ffn_down", "mlp.c_proj", kConv1d}},
          .query_factor = 0};
}

Layout phi3_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.query_factor = 0;
  layout.set({{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}});
  return layout;
}

Layout olmo_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.set({{"post_attention_norm", "post_attention_layernorm"},
              {"post_ffw_norm", "post_feedforward_layernorm"}});
  return layout;
}

}  // namespace graft::gguf
