#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"
#include "models/families.h"
#include "models/gemma4_layers.h"

namespace graft {
namespace {

// Published configs give the head shape of full-attention layers in global_head_dim and
// num_global_key_value_heads. transformers re-saves these as per_layer_config, a map from a layer's
// index to the keys that differ in that layer.
std::vector<HeadShape> read_layer_heads(const DecoderBuilder& decoder,
                                        const std::vector<bool>& is_sliding, bool k_eq_v) {
  const Config& config = decoder.parts.config;
  std::vector<HeadShape> heads(decoder.num_layers, decoder.attention.heads);
  if (!config.contains("per_layer_config")) {
    HeadShape full = decoder.attention.heads;
    full.head_dim = read_size(config, "global_head_dim", 512, kMaxCount);
    if (k_eq_v) {
      full.num_kv_heads =
          read_size(config, "num_global_key_value_heads", full.num_kv_heads, kMaxCount);
    }
    require_sound_heads(config, full, "num_global_key_value_heads", "global_head_dim");
    for (int index = 0; index < decoder.num_layers; ++index) {
      if (!is_sliding[index]) heads[index] = full;
    }
  } else if (const auto layers = config.child("per_layer_config")) {
    for (const auto& [number, changes] : layers->children()) {
      std::size_t index = heads.size();
      const char* end = number.data() + number.size();
      if (std::from_chars(number.data(), end, index).ptr != end || index >= heads.size()) {
        layers->fail(number, "is not the number of a layer. Correct it.");
      }
      for (const std::string& key : changes.keys()) {
        if (key == "head_dim" || key == "num_key_value_heads") continue;
        changes.fail(key, "cannot differ by layer in graft; only the heads can. Remove it.");
      }
      heads[index] = read_heads(changes, heads[index]);
    }
  }
  return heads;
}

// Whether the tokens of an image attend to each other bidirectionally.
bool reads_images_whole(const Config& config, bool fallback) {
  const char* key = "use_bidirectional_attention";
  if (!config.contains(key)) return fallback;
  if (config.is_blank(key)) return false;
  const auto scope = config.require<std::string>(key);
  if (scope == "vision") return true;
  config.fail(key, fmt::format("is '{}', but text must be causal to generate. Use a causal model.",
                               printable(scope)));
}

std::optional<ExpertsConfig> read_experts(const DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  if (!config.get("enable_moe_block", false)) return std::nullopt;
  return decoder.experts(read_size(config, "num_experts", {}, kMaxCount), "top_k_experts", {},
                         read_size(config, "moe_intermediate_size", {}, kMaxWidth));
}

RopeConfig read_rope(const DecoderBuilder& decoder, bool is_sliding, int head_dim) {
  const Config& config = decoder.parts.config;
  const Config object =
      is_sliding ? rope_object_for(config, "sliding_attention", R"({"rope_theta": 1e4})")
                 : rope_object_for(config, "full_attention",
                                   R"({"rope_type": "proportional", "partial_rotary_factor": 0.25,
                                       "rope_theta": 1e6})");
  return read_rope_config(config, object, head_dim, decoder.max_position_embeddings,
                          {.theta = is_sliding ? 1e4 : 1e6});
}

// The defaults in which the 12B model's class differs from the others'.
struct Gemma4Defaults {
  int max_position_embeddings = 131072;
  int sliding_window = 512;
  int hidden_size_per_layer_input = 256;
  bool reads_images_whole = false;
  bool full_layers_read_images_whole = false;  // and not only the sliding ones
};

int read_per_layer_size(const Config& config, int fallback) {
  const char* key = "hidden_size_per_layer_input";
  return config.contains(key) && !config.has(key) ? 0 : read_count(config, key, fallback);
}

std::unique_ptr<SelfAttention> make_gemma4_attention(const DecoderBuilder& decoder, int index,
                                                     const AttentionConfig& config, int rope,
                                                     bool values_come_from_k_proj) {
  AttentionBuilder attention = decoder.self_attn(index);
  attention.config = config;
  if (values_come_from_k_proj && !config.borrowed) {
    attention.qkv.k = attention.projection("k_proj", config.heads.kv_size()).columns();
    attention.qkv.v = attention.qkv.k;
  }
  attention.ops.values = {normalize_with(PlainRmsNorm(
      attention.scope.table->backend(), config.heads.head_dim, decoder.spec.norm.eps))};
  return attention.normalize_heads(decoder.spec.norm).rotate(rope).build();
}

DecoderSpec build_gemma4(const FamilyParts& parts, const Gemma4Defaults& own) {
  const Config& config = parts.config;
  DecoderDefaults defaults = kGemmaDefaults;
  defaults.vocab_size = 262144;
  defaults.num_hidden_layers = 30;
  defaults.max_position_embeddings = own.max_position_embeddings;
  defaults.norm_kind = NormKind::kRms;
  DecoderBuilder decoder(parts, defaults);
  set_up_gemma(decoder);
  decoder.spec.has_bidirectional_images = reads_images_whole(config, own.reads_images_whole);
  decoder.attention.scale = 1.0F;

  auto is_sliding =
      read_layer_types(config, "sliding_attention", all_but_every(6, decoder.num_layers));
  is_sliding.back() = false;
  const bool k_eq_v = config.get("attention_k_eq_v", false);
  const auto heads = read_layer_heads(decoder, is_sliding, k_eq_v);
  const auto experts = read_experts(decoder);
  if (experts) decoder.layer_form.mlp.input = nullptr;
  const int first_borrower =
      decoder.num_layers - std::max(0, config.get("num_kv_shared_layers", 0));
  const int borrower_mlp_factor = config.get("use_double_wide_mlp", false) ? 2 : 1;
  const int per_layer_size = read_per_layer_size(config, own.hidden_size_per_layer_input);
  if (per_layer_size > 0) decoder.spec.side_inputs = PerLayerInputs(decoder, per_layer_size);

  // The config shared by full layers (index 0) and by sliding layers (index 1). Its `borrowed` is
  // the cache of the latest such layer that has its own.
  std::array<std::optional<AttentionConfig>, 2> kinds;
  std::array<int, 2> ropes{};
  for (int index = 0; index < decoder.num_layers; ++index) {
    const int type = is_sliding[index] ? 1 : 0;
    std::optional<AttentionConfig>& kind = kinds[type];
    const bool borrows = index >= first_borrower;
    if (!kind) {
      if (borrows) {
        config.fail("num_kv_shared_layers",
                    "leaves a layer with no earlier one of its type to share with. Correct it.");
      }
      kind = decoder.attention;
      kind->heads = heads[index];
      ropes[type] = static_cast<int>(decoder.spec.ropes.size());
      decoder.spec.ropes.push_back(read_rope(decoder, is_sliding[index], heads[index].head_dim));
      if (is_sliding[index]) {
        kind->attention_window.window =
            read_size(config, "sliding_window", own.sliding_window, kMaxPositions);
      }
      kind->has_bidirectional_images = decoder.spec.has_bidirectional_images &&
                                       (is_sliding[index] || own.full_layers_read_images_whole);
    }
    if (heads[index] != kind->heads) {
      config.fail("per_layer_config", "gives layers of one type different heads. Correct it.");
    }
    if (!borrows) kind->borrowed.reset();
    auto mixer =
        make_gemma4_attention(decoder, index, *kind, ropes[type], k_eq_v && !is_sliding[index]);
    kind->borrowed = mixer->cache_slot();
    const int width = decoder.intermediate_size * (borrows ? borrower_mlp_factor : 1);
    auto mlp = decoder.mlp(decoder.layer(index) / "mlp", width);
    if (experts) {
      mlp = std::make_unique<MlpBesideExperts>(decoder.layer(index), std::move(mlp), *experts,
                                               decoder.spec.norm);
    }
    decoder.spec.layers.push_back(std::make_unique<Gemma4Layer>(
        decoder, index, LayerBlocks{std::move(mixer), std::move(mlp)}, per_layer_size));
  }
  return std::move(decoder.spec);
}

}  // namespace

DecoderSpec make_gemma4(const FamilyParts& parts) { return build_gemma4(parts, {}); }

DecoderSpec make_gemma4_unified(const FamilyParts& parts) {
  return build_gemma4(parts, {.max_position_embeddings = 262144,
                              .sliding_window = 1024,
                              .hidden_size_per_layer_input = 0,
                              .reads_images_whole = true,
                              .full_layers_read_images_whole = true});
}

}  // namespace graft
