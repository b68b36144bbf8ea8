#include "checkpoint/gguf/architectures.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "checkpoint/config_sizes.h"

namespace graft::gguf {
namespace {

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"llama", read_llama, llama_layout},
    {"mistral3", read_mistral3, llama_layout},
    {"smollm3", read_smollm3, llama_layout},
    {"llama4", read_llama4, llama4_layout},
    {"muse-glimmer", read_muse_glimmer, muse_glimmer_layout},
    {"qwen2", read_qwen2, plain_layout},
    {"qwen3", read_qwen3, plain_layout},
    {"qwen3moe", read_qwen3, plain_layout},
    {"qwen2vl", read_qwen2_vl, plain_layout},
    {"qwen3vl", read_qwen3_vl, plain_layout},
    {"qwen3vlmoe", read_qwen3_vl, plain_layout},
    {"qwen3next", read_qwen3_next, qwen3_next_layout},
    {"qwen35", read_qwen3_5, qwen3_5_layout},
    {"qwen35moe", read_qwen3_5, qwen3_5_layout},
    {"gemma2", read_gemma2, gemma_layout},
    {"gemma3", read_gemma3, gemma_layout},
    {"gemma4", read_gemma4, gemma4_layout},
    {"gpt-oss", read_gpt_oss, gpt_oss_layout},
    {"glm4moe", read_glm4_moe, glm4_moe_layout},
    {"deepseek2", read_deepseek, deepseek_layout},
    {"granite", read_granite, granite_layout},
    {"granitemoe", read_granite, granite_layout},
    {"granitehybrid", read_granite, granite_layout},
    {"nemotron_h", read_nemotron_h, nemotron_h_layout},
    {"nemotron_h_moe", read_nemotron_h, nemotron_h_layout},
    {"lfm2", read_lfm2, lfm2_layout},
    {"lfm2moe", read_lfm2, lfm2_layout},
    {"gpt2", read_gpt2, gpt2_layout},
    {"phi3", read_phi3, phi3_layout},
    {"olmo2", read_olmo, olmo_layout},
    {"bert", read_bert, bert_layout},
});

}  // namespace

Layout Architecture::layout(const Config& config) const {
  for (const char* key : {"text_config", "llm_config"}) {
    if (const auto decoder = config.child(key)) return make_layout(*decoder);
  }
  return make_layout(config);
}

const Architecture& find_architecture(const Config& general) {
  const auto name = general.require<std::string>("architecture");
  std::vector<std::string_view> known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture;
    known.push_back(architecture.name);
  }
  general.fail("architecture",
               fmt::format("is '{}', which graft does not run. Use a model of architecture {}.",
                           printable(name), fmt::join(known, ", ")),
               Fault::kUnsupported);
}

Layout plain_layout(const Config& /*config*/) {
  Layout layout{.outer = {{"token_embd", "model.embed_tokens"},
                          {"output_norm", "model.norm"},
                          {"output", "lm_head"},
                          {"rope_freqs", "", Rule::Change::kSetting},
                          {"rope_factors_long", "", Rule::Change::kSetting},
                          {"rope_factors_short", "", Rule::Change::kSetting}},
                .inner = {{"attn_norm", "input_layernorm"},
                          {"attn_q", "self_attn.q_proj"},
                          {"attn_k", "self_attn.k_proj"},
                          {"attn_v", "self_attn.v_proj"},
                          {"attn_output", "self_attn.o_proj"},
                          {"attn_q_norm", "self_attn.q_norm"},
                          {"attn_k_norm", "self_attn.k_norm"},
                          {"ffn_norm", "post_attention_layernorm"},
                          {"ffn_gate", "mlp.gate_proj"},
                          {"ffn_up", "mlp.up_proj"},
                          {"ffn_down", "mlp.down_proj"}}};
  name_experts(layout, "mlp", "gate");
  return layout;
}

Layout permuted_layout(const Config& config) {
  const int num_heads = read_size(config, "num_attention_heads", {}, kMaxCount);
  const int num_kv_heads = config.find<int>("num_key_value_heads").value_or(num_heads);
  const auto paired = [](int heads) {
    return [heads](std::int64_t rows) { return paired_rows_order(rows, heads); };
  };
  Layout layout = plain_layout(config);
  layout.set({{.stored = "attn_q", .name = "self_attn.q_proj", .rows = paired(num_heads)},
              {.stored = "attn_k", .name = "self_attn.k_proj", .rows = paired(num_kv_heads)}});
  return layout;
}

MakeOrder parts_by_head(int num_heads, std::vector<int> part_sizes) {
  return [num_heads, sizes = std::move(part_sizes)](std::int64_t size) {
    const auto head_size = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
    if (size != num_heads * head_size || size > kMaxWidth) return Order();
    Order order;
    for (int head = 0; head < num_heads; ++head) {
      int start = 0;
      for (const int part : sizes) {
        for (int i = 0; i < part; ++i) order.push_back(start + head * part + i);
        start += num_heads * part;
      }
    }
    return order;
  };
}

void name_experts(Layout& layout, std::string_view scope, std::string_view router) {
  layout.set({{"ffn_gate_inp", fmt::format("{}.{}", scope, router)}});
  for (const char* part : {"gate", "up", "down"}) {
    layout.set(
        {{fmt::format("ffn_{}_exps", part), fmt::format("{}.experts.{{}}.{}_proj", scope, part)}});
  }
}

void name_shared_expert(Layout& layout, std::string_view name) {
  for (const char* part : {"gate", "up", "down"}) {
    layout.set({{fmt::format("ffn_{}_shexp", part), fmt::format("{}.{}_proj", name, part)}});
  }
}

void add_one_to_norms(Layout& layout, std::string_view ending) {
  for (std::vector<Rule>* rules : {&layout.outer, &layout.inner}) {
    for (Rule& rule : *rules) {
      if (rule.name.ends_with(ending)) rule.change = Rule::Change::kPlusOne;
    }
  }
}

}  // namespace graft::gguf
