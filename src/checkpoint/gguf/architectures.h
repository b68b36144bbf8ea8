#pragma once

#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/gguf/layout.h"

namespace graft::gguf {

class ConfigBuilder;

// One value of general.architecture, which may stand for several of Hugging Face's families.
struct Architecture {
  std::string_view name;
  void (*read_config)(ConfigBuilder& builder);
  // Takes the decoder's config, be it made from metadata or Hugging Face's own.
  Layout (*make_layout)(const Config& config);

  // Takes the whole config.json. Throws CheckpointError.
  [[nodiscard]] Layout layout(const Config& config) const;
};

// `general` is GgufFile::settings("general"). Throws CheckpointError if graft has no such one.
const Architecture& find_architecture(const Config& general);

// What the files of families/ share.

inline constexpr int kSigmoidGating = 2;  // a value of expert_gating_func

// Llama's names, which most families have, for tensors that are stored as they are.
Layout plain_layout(const Config& config);
// The same, with the rows of q_proj and k_proj in the order of llama.cpp's RoPE.
Layout permuted_layout(const Config& config);
// For an axis that is stored as each head's first part, then each head's second part, and so on.
// Hugging Face has all the parts of a head together.
MakeOrder parts_by_head(int num_heads, std::vector<int> part_sizes);
// Names the experts "<scope>.experts" and their router "<scope>.<router>".
void name_experts(Layout& layout, std::string_view scope, std::string_view router);
// Names the module that holds a shared expert's gate_proj, up_proj and down_proj.
void name_shared_expert(Layout& layout, std::string_view name);
// Marks the norms whose Hugging Face names end in `ending` as stored with 1 added.
void add_one_to_norms(Layout& layout, std::string_view ending);

// families/llama.cpp
void read_llama(ConfigBuilder& builder);
void read_mistral3(ConfigBuilder& builder);
void read_smollm3(ConfigBuilder& builder);
void read_llama4(ConfigBuilder& builder);
void read_muse_glimmer(ConfigBuilder& builder);
Layout llama_layout(const Config& config);
Layout llama4_layout(const Config& config);
Layout muse_glimmer_layout(const Config& config);

// families/qwen.cpp
void read_qwen2(ConfigBuilder& builder);
void read_qwen3(ConfigBuilder& builder);
void read_qwen2_vl(ConfigBuilder& builder);
void read_qwen3_vl(ConfigBuilder& builder);
void read_qwen3_next(ConfigBuilder& builder);
void read_qwen3_5(ConfigBuilder& builder);
Layout qwen3_next_layout(const Config& config);
Layout qwen3_5_layout(const Config& config);

// families/gemma.cpp
void read_gemma2(ConfigBuilder& builder);
void read_gemma3(ConfigBuilder& builder);
void read_gemma4(ConfigBuilder& builder);
Layout gemma_layout(const Config& config);
Layout gemma4_layout(const Config& config);

// families/mixtures.cpp
void read_gpt_oss(ConfigBuilder& builder);
void read_glm4_moe(ConfigBuilder& builder);
void read_deepseek(ConfigBuilder& builder);
// The keys of DeepSeek's router, which other families share.
void read_grouped_routing(ConfigBuilder& builder);
Layout gpt_oss_layout(const Config& config);
Layout glm4_moe_layout(const Config& config);
Layout deepseek_layout(const Config& config);

// families/hybrids.cpp
void read_granite(ConfigBuilder& builder);
void read_nemotron_h(ConfigBuilder& builder);
void read_lfm2(ConfigBuilder& builder);
Layout granite_layout(const Config& config);
Layout nemotron_h_layout(const Config& config);
Layout lfm2_layout(const Config& config);

// families/bert.cpp
void read_bert(ConfigBuilder& builder);
Layout bert_layout(const Config& config);

// families/dense.cpp
void read_gpt2(ConfigBuilder& builder);
void read_phi3(ConfigBuilder& builder);
void read_olmo(ConfigBuilder& builder);
Layout gpt2_layout(const Config& config);
Layout phi3_layout(const Config& config);
Layout olmo_layout(const Config& config);

}  // namespace graft::gguf
