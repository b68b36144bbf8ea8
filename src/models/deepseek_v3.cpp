#include <cmath>

#include "base/repeatable_math.h"
#include "layers/latent_attention.h"
#include "models/families.h"
#include "models/mixtures.h"

namespace graft {
namespace {

// DeepSeek applies YaRN's temperature to the whole score, and not only to the rotated channels.
double read_score_factor(const Config& config) {
  const Config rope = find_rope_object(config);
  const auto kind = rope.find<std::string>(first_key_of(rope, {"rope_type", "type"}));
  const double weight = rope.find<double>("mscale_all_dim").value_or(0);
  if (kind.value_or("default") == "default" || weight == 0) return 1;
  const auto factor = rope.require<double>("factor");
  const double root = factor <= 1 ? 1 : 0.1 * weight * repeatable::log(factor) + 1;
  return root * root;
}

LatentAttentionConfig read_latent_attention(const DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  LatentAttentionConfig attention{
      .hidden_size = decoder.spec.hidden_size,
      .heads = {decoder.attention.heads.num_heads,
                read_size(config, "qk_nope_head_dim", 128, kMaxCount),
                read_size(config, "v_head_dim", 128, kMaxCount)},
      .rotated_dim = decoder.attention.heads.head_dim,
      .latent_dim = read_size(config, "kv_lora_rank", 512, kMaxCount),
      .norm_eps = 1e-6F,  // whatever rms_norm_eps says, as in transformers and DeepSeek's code
      .has_bias = config.get("attention_bias", false),
      .pairs_neighbours = config.get("rope_interleave", !config.contains("rope_interleave"))};
  if (config.has("q_lora_rank") || !config.contains("q_lora_rank")) {
    attention.query_rank = read_size(config, "q_lora_rank", 1536, kMaxWidth);
  }
  attention.scale = static_cast<float>(read_score_factor(config) /
                                       std::sqrt(attention.heads.key_dim + attention.rotated_dim));
  return attention;
}

}  // namespace

DecoderSpec make_deepseek_v3(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, {.vocab_size = 129280,
                                 .hidden_size = 7168,
                                 .intermediate_size = 18432,
                                 .num_hidden_layers = 61,
                                 .num_attention_heads = 128,
                                 .head_dim = 64,
                                 .max_position_embeddings = 4096});
  HeadShape& rotated = decoder.attention.heads;
  rotated.head_dim = read_size(parts.config, "qk_rope_head_dim", 64, kMaxCount);
  require_sound_heads(parts.config, rotated, "num_key_value_heads", "qk_rope_head_dim");
  decoder.read_rope();
  const LatentAttentionConfig attention = read_latent_attention(decoder);
  if (parts.config.find<int>("moe_layer_freq").value_or(1) != 1) {
    parts.config.fail("moe_layer_freq",
                      "is not 1, which DeepSeek's code honours and transformers ignores. Use a "
                      "model with experts in every layer after the dense ones.",
                      Fault::kUnsupported);
  }
  const GroupedMlps mlps(decoder, {.n_routed_experts = 256,
                                   .moe_intermediate_size = 2048,
                                   .n_group = 8,
                                   .topk_group = 4,
                                   .routed_scaling_factor = 2.5,
                                   .first_k_dense_replace = 3});
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer({std::make_unique<LatentAttention>(decoder.layer(index) / "self_attn",
                                                         attention, *parts.cache_plan),
                       mlps(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
