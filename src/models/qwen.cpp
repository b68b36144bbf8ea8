#include "models/families.h"
#include "models/mixtures.h"

namespace graft {
namespace {

constexpr DecoderDefaults kQwen2Defaults = {.vocab_size = 151936,
                                            .intermediate_size = 22016,
                                            .num_key_value_heads = 32,
                                            .max_position_embeddings = 32768};

std::optional<int> read_window(const Config& config) {
  if (!config.get("use_sliding_window", false)) return std::nullopt;
  return read_window_size(config, "sliding_window", 4096);
}

DecoderSpec finish_dense(DecoderBuilder& decoder, bool has_head_norms) {
  const Config& config = decoder.parts.config;
  const auto window = read_window(config);
  const int num_full = window ? config.get("max_window_layers", 28) : decoder.num_layers;
  std::vector<bool> is_sliding(decoder.num_layers);
  for (int index = 0; index < decoder.num_layers; ++index) is_sliding[index] = index >= num_full;
  decoder.read_rope();
  const auto windows = read_windows(config, window, is_sliding);
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.attention.attention_window = windows[index];
    AttentionBuilder attention = decoder.self_attn(index);
    if (has_head_norms) attention.normalize_heads(decoder.spec.norm);
    decoder.add_layer({attention.rotate().build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace

DecoderSpec make_qwen2(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, kQwen2Defaults);
  decoder.qkv_bias = true;
  return finish_dense(decoder, false);
}

DecoderSpec make_qwen3(const FamilyParts& parts) {
  DecoderDefaults defaults = kQwen2Defaults;
  defaults.head_dim = 128;
  DecoderBuilder decoder(parts, defaults);
  decoder.read_attention_bias();
  return finish_dense(decoder, true);
}

DecoderSpec make_qwen3_moe(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 151936,
                                 .hidden_size = 2048,
                                 .intermediate_size = 6144,
                                 .num_hidden_layers = 24,
                                 .num_key_value_heads = 4,
                                 .max_position_embeddings = 32768});
  decoder.read_rope();
  decoder.read_attention_bias();
  decoder.attention.attention_window.window = read_window(config);

  const char* count_key = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  ExpertsConfig experts =
      decoder.experts(read_size(config, count_key, 128, kMaxCount), "num_experts_per_tok", 8,
                      read_size(config, "moe_intermediate_size", 768, kMaxWidth));
  if (!config.get("norm_topk_prob", false)) experts.router.score = RouterScore::kSoftmax;
  const auto is_sparse = read_sparse_layers(decoder);

  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer({decoder.self_attn(index).normalize_heads(decoder.spec.norm).rotate().build(),
                       is_sparse[index]
                           ? make_mixture(decoder.layer(index) / "mlp", "gate", experts)
                           : decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

}  // namespace graft
