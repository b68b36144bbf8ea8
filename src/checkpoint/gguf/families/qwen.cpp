// The Qwen families.

#include <numeric>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {
namespace {

// Returns whether there are experts.
bool read_qwen_experts(ConfigBuilder& builder) {
  if (builder.find<int>("expert_count").value_or(0) == 0) return false;
  builder.copy({{"expert_count", "num_experts"},
                {"expert_used_count", "num_experts_per_tok"},
                {"expert_feed_forward_length", "moe_intermediate_size"},
                {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"}});
  builder.config["norm_topk_prob"] = true;
  Json& dense = builder.config["mlp_only_layers"] = Json::array();
  for (int layer = 0; layer < builder.num_layers; ++layer) {
    if (builder.layer_has("ffn_up.weight", layer)) dense.push_back(layer);
  }
  return true;
}

// The file pads the three sections with a fourth.
void read_sections(ConfigBuilder& builder) {
  const char* key = "rope.dimension_sections";
  std::vector<int> sections = builder.find<std::vector<int>>(key).value_or(std::vector<int>());
  if (sections.size() == 4 && sections.back() == 0) sections.pop_back();
  if (sections.size() != 3) builder.refuse(key);
  builder.config["rope_parameters"]["mrope_section"] = sections;
}

// Returns whether there are experts.
bool read_delta_net_model(ConfigBuilder& builder) {
  builder.read_decoder();
  Json& config = builder.config;
  config["rope_parameters"].emplace("partial_rotary_factor", 1);
  config["attention_bias"] = builder.layer_has("attn_output.bias");
  const int num_value_heads = builder.size("ssm.time_step_rank");
  config["linear_num_value_heads"] = num_value_heads;
  config["linear_value_head_dim"] = builder.size("ssm.inner_size") / num_value_heads;
  config["linear_num_key_heads"] = builder.size("ssm.group_count");
  config["linear_key_head_dim"] = builder.size("ssm.state_size");
  config["linear_conv_kernel_dim"] = builder.size("ssm.conv_kernel");
  const int interval = builder.size("full_attention_interval", 4);
  builder.set_layer_types("linear_attention",
                          builder.pattern("attention.recurrent_layers", interval));
  return read_qwen_experts(builder);
}

struct DeltaHeads {
  explicit DeltaHeads(const Config& config)
      : num_keys(read_size(config, "linear_num_key_heads", 16, kMaxCount)),
        num_values(read_size(config, "linear_num_value_heads", 32, kMaxCount)),
        key_dim(read_size(config, "linear_key_head_dim", 128, kMaxCount)),
        value_dim(read_size(config, "linear_value_head_dim", 128, kMaxCount)) {}

  // An axis of `first` other items, and then `run` for each value head. Hugging Face has the value
  // heads of one key head together. The file has the first of every key head, then the second.
  [[nodiscard]] MakeOrder tiled(int first, int run) const {
    if (num_values == num_keys) return nullptr;
    return [*this, first, run](std::int64_t size) {
      if (num_values % num_keys != 0 || size != first + num_values * run) return Order();
      const int repeats = num_values / num_keys;
      Order order(size);
      std::iota(order.begin(), order.end(), 0);
      for (int head = 0; head < num_values; ++head) {
        const int stored = head % repeats * num_keys + head / repeats;
        const auto start = order.begin() + first + std::ptrdiff_t{head} * run;
        std::iota(start, start + run, first + stored * run);
      }
      return order;
    };
  }

  int num_keys;
  int num_values;
  int key_dim;
  int value_dim;
};

Layout delta_net_layout(const Config& config) {
  Layout layout = plain_layout(config);
  layout.query_factor = 2;
  layout.set({{"post_attention_norm", "post_attention_layernorm"},
              {"ffn_gate_inp_shexp", "mlp.shared_expert_gate", Rule::Change::kRow}});
  name_shared_expert(layout, "mlp.shared_expert");
  add_one_to_norms(layout, "norm");
  layout.set({{"ssm_norm", "linear_attn.norm"}});
  return layout;
}

}  // namespace

void read_qwen2(ConfigBuilder& builder) {
  builder.config["model_type"] = "qwen2";
  builder.read_decoder();
}

void read_qwen3(ConfigBuilder& builder) {
  builder.read_decoder();
  builder.read_biases();
  builder.config["model_type"] = read_qwen_experts(builder) ? "qwen3_moe" : "qwen3";
}

// Qwen2.5-VL has the same decoder, and differs only in its projector.
void read_qwen2_vl(ConfigBuilder& builder) {
  builder.wrapper = "qwen2_vl";
  builder.config["model_type"] = "qwen2_vl_text";
  builder.read_decoder();
  read_sections(builder);
}

void read_qwen3_vl(ConfigBuilder& builder) {
  builder.read_decoder();
  builder.read_biases();
  read_sections(builder);
  builder.ignore({"n_deepstack_layers"});
  builder.wrapper = read_qwen_experts(builder) ? "qwen3_vl_moe" : "qwen3_vl";
  builder.config["model_type"] = builder.wrapper + "_text";
}

void read_qwen3_next(ConfigBuilder& builder) {
  builder.config["model_type"] = "qwen3_next";
  if (!read_delta_net_model(builder)) builder.config["num_experts"] = 0;
}

void read_qwen3_5(ConfigBuilder& builder) {
  builder.wrapper = read_delta_net_model(builder) ? "qwen3_5_moe" : "qwen3_5";
  builder.config["model_type"] = builder.wrapper + "_text";
  read_sections(builder);
}

Layout qwen3_next_layout(const Config& config) {
  const DeltaHeads heads(config);
  const int values = heads.num_values / heads.num_keys * heads.value_dim;
  Layout layout = delta_net_layout(config);
  // Older converters kept in_proj_qkvz whole, as ssm_in.
  layout.set(
      {{"ssm_in", "linear_attn.in_proj_qkvz"},
       {.stored = "attn_qkv",
        .name = "linear_attn.in_proj_qkvz",
        .rows = parts_by_head(heads.num_keys, {heads.key_dim, heads.key_dim, values, values}),
        .joined = "attn_gate",
        .may_stay_apart = true},
       {"ssm_ba", "linear_attn.in_proj_ba"},
       {"ssm_conv1d", "linear_attn.conv1d", Rule::Change::kConvolution},
       {"ssm_a", "linear_attn.A_log", Rule::Change::kNegativeExp},
       {"ssm_dt.bias", "linear_attn.dt_bias"},
       {"ssm_out", "linear_attn.out_proj"}});
  return layout;
}

Layout qwen3_5_layout(const Config& config) {
  using enum Rule::Change;
  const DeltaHeads heads(config);
  const MakeOrder qkv = heads.tiled(2 * heads.num_keys * heads.key_dim, heads.value_dim);
  const MakeOrder values = heads.tiled(0, heads.value_dim);
  const MakeOrder gates = heads.tiled(0, 1);
  Layout layout = delta_net_layout(config);
  layout.set({{"attn_qkv", "linear_attn.in_proj_qkv", kNone, qkv},
              {"attn_gate", "linear_attn.in_proj_z", kNone, values},
              {"ssm_beta", "linear_attn.in_proj_b", kNone, gates},
              {"ssm_alpha", "linear_attn.in_proj_a", kNone, gates},
              {"ssm_conv1d", "linear_attn.conv1d", kConvolution, qkv},
              {"ssm_a", "linear_attn.A_log", kNegativeExp, gates},
              {"ssm_dt.bias", "linear_attn.dt_bias", kNone, gates},
              {.stored = "ssm_out", .name = "linear_attn.out_proj", .columns = values}});
  return layout;
}

}  // namespace graft::gguf
